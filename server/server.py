"""The server that users hold."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

from ..transport import builtin, forks
from ..transport.address import DEFAULT, Address
from ..transport.deadline import NEVER
from ..transport.device import DeviceLike
from ..transport.encode import encode
from ..transport.errors import InvalidArgumentError
from ..transport.form import Form
from ..transport.limits import default_max_memory, parse_size
from ..transport.links.handshake import Issuer
from .gate import Gate
from .grpc_front import GrpcFront
from .method import Method
from .service import Service
from .shm_front import ShmFront
from .socket_front import SocketFront

F = TypeVar("F", bound=Callable[..., Any])

_MAX_QUEUE = 1024


class MethodOptions(TypedDict, total=False):
    name: str
    framework: str | None
    device: DeviceLike | None
    concurrency: int
    """How many calls may run at once. The default is 1: models are seldom thread-safe."""
    max_queue: int
    """How many calls may wait. One more is refused at once."""


class Server:
    """Serves methods on `address`. With port 0, `address` has the real one after `start`.

    `max_memory` bounds the received bytes that are alive at one time. `socket_dir` is a folder
    through which clients in other network namespaces reach the shm lane. `info` is shown by
    `describe`.
    """

    def __init__(
        self,
        address: str = DEFAULT,
        *,
        insecure: bool = False,
        socket_dir: str | os.PathLike[str] | None = None,
        max_memory: int | str | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        self._address = Address.parse(address)
        if not insecure and not self._address.is_loopback():
            raise InvalidArgumentError(
                f"{self._address} is beyond loopback, where anyone could call it and read its "
                "traffic: pass insecure=True if that is what you want"
            )
        encode(("info",), info)
        limit = default_max_memory() if max_memory is None else parse_size(max_memory)
        self._service = Service(limit, info or {})
        self._socket_dir = None if socket_dir is None else Path(socket_dir)
        self._grpc: GrpcFront | None = None
        self._fronts: list[SocketFront] = []
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        forks.in_child(self, Server._after_fork)

    def _after_fork(self) -> None:
        """A running server stays with the parent. In a child, it counts as stopped."""
        self._lock, stopped = threading.Lock(), self._stopped.is_set()
        self._stopped = threading.Event()
        if stopped or self._grpc is not None:
            self._stopped.set()
        else:
            self._service.issuer = Issuer()

    @property
    def address(self) -> str:
        return str(self._address)

    @overload
    def method(self, function: F, /, **options: Unpack[MethodOptions]) -> F: ...
    @overload
    def method(self, /, **options: Unpack[MethodOptions]) -> Callable[[F], F]: ...
    def method(self, function: Any = None, /, **options: Unpack[MethodOptions]) -> Any:
        """Serve a function. Use it as a decorator, with or without options."""
        if unknown := options.keys() - MethodOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if function is None:
            return lambda function: self.method(function, **options)
        name = options.get("name") or getattr(function, "__name__", None)
        if not callable(function) or not isinstance(name, str) or name.startswith(builtin.PREFIX):
            raise InvalidArgumentError(
                f"a method needs a function, and a name that does not start with {builtin.PREFIX!r}"
            )
        concurrency, max_queue = options.get("concurrency", 1), options.get("max_queue", _MAX_QUEUE)
        counts = isinstance(concurrency, int) and isinstance(max_queue, int)
        if not (counts and concurrency >= 1 and max_queue >= 0):
            raise InvalidArgumentError("concurrency must be 1 or more, and max_queue 0 or more")
        form = Form(options.get("framework"), options.get("device"))
        self._service.add(Method(name, function, form, Gate(concurrency, max_queue)))
        return function

    def start(self) -> Self:
        """Listen, and serve from background threads."""
        with self._lock:
            if self._stopped.is_set():
                raise InvalidArgumentError("a server that has stopped cannot start again")
            if self._grpc is None:
                self._listen()
                _RUNNING.add(self)
        return self

    def _listen(self) -> None:
        fronts: list[SocketFront] = []
        grpc = GrpcFront(self._service, lambda: [front.offer for front in fronts])
        address = grpc.bind(self._address)
        try:
            fronts.append(ShmFront(self._service, self._socket_dir))
        except BaseException:
            grpc.start()  # Only a server that has started gives its port back.
            grpc.stop(0)()
            raise
        grpc.start()
        self._grpc, self._fronts, self._address = grpc, fronts, address

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the server has stopped. False if `timeout` came first."""
        return self._stopped.wait(timeout)

    def serve(self) -> None:
        """Start, and serve until `stop` or Ctrl-C."""
        with self:
            try:
                self.wait()
            except KeyboardInterrupt:
                pass

    def stop(self, grace: float = 5.0) -> None:
        """Refuse new calls, give those in flight `grace` seconds, and cancel the rest."""
        deadline = NEVER.within(grace)
        with self._lock:
            if self._grpc is not None and not self._stopped.is_set():
                self._service.draining = True
                wait_for_grpc = self._grpc.stop(deadline.remaining() or 0)
                for front in self._fronts:
                    front.drain()
                while self._service.calls and deadline.remaining() != 0:
                    time.sleep(0.005)
                for front in self._fronts:
                    front.stop()
                wait_for_grpc()
            self._stopped.set()
            _RUNNING.discard(self)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()


# A server that has started runs until it is stopped, whether or not its user still holds it.
_RUNNING: set[Server] = set()

"""The server that users hold."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from ..transport import forks
from ..transport.address import DEFAULT, Address
from ..transport.deadline import NEVER
from ..transport.encode import encode
from ..transport.errors import InvalidArgumentError
from ..transport.limits import default_max_memory, parse_size
from ..transport.links.handshake import Issuer
from ..transport.security import TLS, bearer
from .method import Method, MethodOptions
from .service import Service
from .shm_front import ShmFront
from .socket_front import SocketFront
from .tcp_front import TcpFront

if TYPE_CHECKING:
    from .grpc_port import GrpcPort

F = TypeVar("F", bound=Callable[..., Any])


class Server:
    """Serves methods on `address`. With port 0, `address` has the real one after `start`.

    - `token`, `tls`: what a client must show, on every lane. An address beyond loopback needs
      `tls`, or `insecure=True`.
    - `socket_dir`: a folder through which other network namespaces reach the shm lane.
    - `data_port`: the port of the tcp lane. 0 picks one, and None offers no such lane.
    - `metrics_port`: serves Prometheus metrics over HTTP, on the same host.
    - `max_memory`: bounds the received bytes that are alive at one time.
    - `info`: shown by `describe`.
    """

    def __init__(
        self,
        address: str = DEFAULT,
        *,
        token: str | None = None,
        tls: TLS | None = None,
        insecure: bool = False,
        socket_dir: str | os.PathLike[str] | None = None,
        data_port: int | None = 0,
        metrics_port: int | None = None,
        max_memory: int | str | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        self._address = Address.parse(address)
        if tls is None and not insecure and not self._address.is_loopback():
            raise InvalidArgumentError(
                f"{self._address} is beyond loopback, where anyone could read its traffic: "
                "pass tls=, or insecure=True if that is what you want"
            )
        if not isinstance(tls, TLS | None):
            raise InvalidArgumentError("tls must be a tensorwire.TLS")
        self._tls, self._tls_context = tls, None if tls is None else tls.context(server=True)
        self._authorization = None if token is None else bearer(token)
        self._data_address, self._metrics_address = (
            None if port is None else Address.parse(str(Address(self._address.host, port)))
            for port in (data_port, metrics_port)
        )
        encode(("info",), info)
        limit = default_max_memory() if max_memory is None else parse_size(max_memory)
        self._service = Service(limit, info or {})
        self._socket_dir = None if socket_dir is None else Path(socket_dir)
        self._grpc: GrpcPort | None = None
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

    @property
    def metrics_address(self) -> str | None:
        metrics = self._service.metrics
        return None if metrics is None else str(metrics.address)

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
        self._service.add(Method.from_options(function, options))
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
        from .grpc_port import GrpcPort  # These are slow to import, and clients need none of them.
        from .grpc_services import add_services
        from .metrics import Metrics

        service = self._service
        fronts: list[SocketFront] = []
        port = GrpcPort(self._authorization)
        add_services(port, service, lambda: [front.offer for front in fronts])
        address = port.bind(self._address, self._tls)
        try:
            fronts.append(ShmFront(service, self._socket_dir))
            fronts.append(TcpFront(service, self._data_address, self._tls_context))
            if self._metrics_address is not None:
                service.metrics = Metrics(self._metrics_address, service.own_methods)
        except BaseException:
            for front in fronts:
                front.drain()
            port.start()  # Only a server that has started gives its port back.
            port.stop()
            raise
        port.start()
        self._grpc, self._fronts, self._address = port, fronts, address

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the server has stopped. False if `timeout` came first."""
        return self._stopped.wait(timeout)

    def serve(self, grace: float = 25.0) -> None:
        """Start, and serve until `stop`, Ctrl-C or SIGTERM. The last two drain for `grace`."""
        try:
            with _sigterm_as_interrupt():
                self.start().wait()
        except KeyboardInterrupt:
            pass
        finally:
            self.stop(grace)

    def stop(self, grace: float = 5.0) -> None:
        """Refuse new calls, give those in flight `grace` seconds, and cancel the rest."""
        deadline = NEVER.within(grace)
        with self._lock:
            if self._grpc is not None and not self._stopped.is_set():
                self._service.draining = True
                self._grpc.drain()
                for front in self._fronts:
                    front.drain()
                while self._service.calls and deadline.remaining() != 0:
                    time.sleep(0.005)
                for front in self._fronts:
                    front.stop()
                self._grpc.stop()
                self._service.loop.close()
                if self._service.metrics is not None:
                    self._service.metrics.close()
            self._stopped.set()
            _RUNNING.discard(self)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pid = os.getpid()

    def interrupt(number: int, frame: object) -> None:
        if os.getpid() == pid:
            raise KeyboardInterrupt
        signal.signal(number, signal.SIG_DFL)  # A forked child ends as it would have.
        signal.raise_signal(number)

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


# A server that has started runs until it is stopped, whether or not its user still holds it.
_RUNNING: set[Server] = set()

"""The server that users hold."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from ..transport import forks
from ..transport.address import DEFAULT, Address
from ..transport.deadline import NEVER
from ..transport.device import DeviceLike
from ..transport.errors import InvalidArgumentError
from ..transport.form import Form
from ..transport.keywords import check_keywords
from ..transport.links.handshake import Issuer
from .method import Method, MethodOptions
from .seat import Seat
from .service import Service
from .settings import ServerOptions, Settings
from .shm_front import ShmFront
from .signals import sigterm_as_interrupt
from .slots import Shape, Slot, Slots
from .socket_front import SocketFront
from .store import Store
from .store_methods import StoreMethods
from .tcp_front import TcpFront

if TYPE_CHECKING:
    from .grpc_port import GrpcPort

F = TypeVar("F", bound=Callable[..., Any])


class Server:
    """Serves methods on `address`. With port 0, `address` has the real one after `start`."""

    def __init__(self, address: str = DEFAULT, **options: Unpack[ServerOptions]) -> None:
        self._service = Service()
        self._store_methods = StoreMethods(self._service)
        self._slots = Slots(self._service)
        self._grpc: GrpcPort | None = None
        self._fronts: list[SocketFront] = []
        self._seat: Seat | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._options: ServerOptions = {}
        self.configure(address, **options)
        forks.in_child(self, Server._after_fork)

    def configure(self, address: str | None = None, **options: Unpack[ServerOptions]) -> None:
        """Change these settings and keep the others. Only before `start`."""
        if self._grpc is not None:
            raise InvalidArgumentError("the server has started, so its settings are fixed")
        merged = self._options | options
        self._settings = settings = Settings(self.address if address is None else address, merged)
        self._options, self._address = merged, settings.address
        self._service.budget.limit, self._service.info = settings.max_memory, settings.info
        self._store_methods.store = settings.store
        self._service.has_store = settings.store is not None

    def _take_seat(self, seat: Seat) -> None:
        """Become one of several workers. Only before `start`, and after `configure`."""
        settings = self._settings
        self._seat, self._address = seat, Address(self._address.host, seat.port)
        settings.data_address = seat.shift(settings.data_address)
        settings.metrics_address = seat.shift(settings.metrics_address)

    @property
    def store(self) -> Store:
        """The store, with the operations that a client has."""
        return self._store_methods.required

    def expect(
        self,
        shape: Shape | None = None,
        dtype: Any = None,
        device: DeviceLike | None = None,
        *,
        max_shape: Shape | None = None,
        framework: str | None = None,
        host: str | None = None,
    ) -> Slot:
        """Prepare a place for one tensor, of exactly `shape` or at most `max_shape`.

        `host` is the name that the sender reaches this server by, if its address does not say.
        """
        if self._grpc is None or self._stopped.is_set():
            raise InvalidArgumentError("the server must be running, so that a sender can reach it")
        address = self._address if self._seat is None else self._seat.own_address(self._address)
        if host is not None:
            address = Address.parse(str(Address(host, address.port)))
        return self._slots.expect(address, shape, max_shape, dtype, Form(framework, device))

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
        check_keywords(options, MethodOptions)
        if function is None:
            return lambda function: self.method(function, **options)
        self._service.add(Method.from_options(function, options))
        return function

    def start(self) -> Self:
        """Listen, and serve from background threads.

        If this fails, nothing is left open, and the server can be configured and started again.
        """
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

        service, settings, seat = self._service, self._settings, self._seat
        shm = ShmFront(service, settings.socket_dir)
        tcp = TcpFront(service, settings.data_address, settings.tls_context)
        offers = [shm.offer, tcp.offer] + ([] if seat is None else [seat.offer()])
        # If any step fails, those before it are undone, and the server is as it was before.
        with contextlib.ExitStack() as undo:
            port = GrpcPort(settings.authorization, service.budget.limit, shared=seat is not None)
            undo.callback(port.abandon)
            add_services(port, service, lambda: offers)
            address = port.bind(self._address, settings.tls)
            if seat is not None:
                port.bind(seat.own_address(address), settings.tls)
            for front in (shm, tcp):
                undo.callback(front.drain)
                front.open()
            if settings.metrics_address is not None:
                undo.callback(setattr, service, "metrics", None)
                service.metrics = Metrics(settings.metrics_address, service.own_methods)
                undo.callback(service.metrics.close)
            port.start()
            undo.pop_all()
        self._grpc, self._fronts, self._address = port, [shm, tcp], address

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the server has stopped. False if `timeout` came first."""
        return self._stopped.wait(timeout)

    def serve(self, grace: float = 25.0) -> None:
        """Start, and serve until `stop`, Ctrl-C or SIGTERM. The last two drain for `grace`."""
        NEVER.within(grace)  # Refused now, and not when it is time to stop.
        try:
            with sigterm_as_interrupt():
                self.start().wait()
        except KeyboardInterrupt:
            pass
        finally:
            if self._grpc is not None:  # A server that failed to start may be started again.
                self.stop(grace)

    def stop(self, grace: float = 5.0) -> None:
        """Refuse new calls, give those in flight `grace` seconds, and cancel the rest."""
        deadline = NEVER.within(grace)
        with self._lock:
            if self._grpc is not None and not self._stopped.is_set():
                self._service.draining = True
                self._grpc.turn_away()
                for front in self._fronts:
                    front.drain()
                self._grpc.drain(deadline)
                while self._service.calls and deadline.remaining() != 0:
                    time.sleep(0.005)
                for front in self._fronts:
                    front.stop()
                self._grpc.stop()
                self._service.loop.close()
                self._slots.close()
                if self._service.metrics is not None:
                    self._service.metrics.close()
            self._stopped.set()
            _RUNNING.discard(self)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()


# A server that has started runs until it is stopped, whether or not its user still holds it.
_RUNNING: set[Server] = set()

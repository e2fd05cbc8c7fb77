"""Several processes behind one address, for handlers that hold the GIL.

The supervisor never imports the application, and no call passes through it.
"""

import contextlib
import logging
import math
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Pipe, wait
from time import monotonic

from ..transport.address import Address
from ..transport.deadline import NEVER, Deadline
from ..transport.errors import Error, InvalidArgumentError, UnavailableError, UnsupportedError
from .loading import App, check_count
from .seat import Seat
from .settings import ServerOptions
from .signals import sigterm_as_interrupt
from .worker import Loaded, Plan, main

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # Before replacing a worker that did not last that long.
_EXIT_SECONDS = 5.0  # What a worker gets beyond the grace, before it is killed.
_log = logging.getLogger("tensorwire")


def serve_workers(
    app: App,
    address: str | None,
    workers: int,
    options: ServerOptions | None = None,
    on_ready: Callable[[str], object] | None = None,
    grace: float = 25.0,
) -> None:
    """Serve "module:attribute" from `workers` processes, until Ctrl-C or SIGTERM.

    `app` may also be an importable function that makes the server.
    `address` and `options` go to `Server.configure` in each. `on_ready` gets the address once
    all of them listen. A worker that dies after that is replaced.
    """
    check_count("workers", workers)
    NEVER.within(grace)
    if not hasattr(socket, "SO_REUSEPORT"):
        raise UnsupportedError("workers need SO_REUSEPORT, which this system lacks")
    if (options or {}).get("store") is not None:
        raise InvalidArgumentError(
            "a store belongs to one server, so workers cannot be given one: "
            "run the store as a server of its own"
        )
    plan = Plan(app, address, workers, options or {}, grace)
    try:
        pickle.dumps(plan)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidArgumentError(
            f"workers make their own servers: give 'module:attribute' and plain settings: {error}"
        ) from None
    supervisor = _Supervisor(plan)
    with contextlib.suppress(KeyboardInterrupt), sigterm_as_interrupt():
        try:
            supervisor.start()
            if on_ready is not None:
                on_ready(str(supervisor.address))
            supervisor.watch()
        finally:
            supervisor.close()


class _Worker:
    def __init__(self, plan: Plan) -> None:
        self.ready = False
        self.started = monotonic()
        self.pipe, theirs = Pipe()
        code = f"from {main.__module__} import main; main()"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the supervisor's to pass on.
            )
        self.tell(plan)

    def tell(self, message: Plan | Seat) -> None:
        with contextlib.suppress(ConnectionError):  # `hear` finds out that it has died.
            self.pipe.send(message)

    def hear(self) -> Loaded | Seat:
        try:
            message: Loaded | Seat | Error = self.pipe.recv()
        except (EOFError, OSError):
            status = self.reap(NEVER.within(_EXIT_SECONDS))
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            when = "" if self.ready else ", before it was ready"
            raise UnavailableError(f"worker {self.process.pid} ended {how}{when}") from None
        if isinstance(message, Error):
            raise message
        return message

    def ask_to_stop(self) -> None:
        if not self.ready:
            self.process.terminate()
        self.pipe.close()

    def reap(self, deadline: Deadline) -> int:
        self.pipe.close()
        try:
            self.process.wait(deadline.remaining())
        except subprocess.TimeoutExpired:
            self.process.kill()
        return self.process.wait()


class _Supervisor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._workers: dict[int, _Worker] = {}
        self._held: list[socket.socket] = []
        self._ports: tuple[int, ...] = ()
        self._pauses = [0.0] * plan.workers
        self._vacant: dict[int, float] = {}  # When to fill each place.

    def start(self) -> None:
        for index in range(self._plan.workers):
            self._workers[index] = _Worker(self._plan)
        while not all(worker.ready for worker in self._workers.values()):
            for index in self._talking(None):
                self._answer(index)

    def watch(self) -> None:
        while True:
            due = min(self._vacant.values(), default=math.inf)
            for index in self._talking(Deadline(due).remaining()):
                try:
                    self._answer(index)
                except Error as error:
                    self._vacate(index, error)
            for index in [index for index, at in self._vacant.items() if at <= monotonic()]:
                try:
                    self._workers[index] = _Worker(self._plan)
                    del self._vacant[index]
                except OSError as error:
                    _log.error("cannot start a worker: %s", error)
                    self._vacant[index] = monotonic() + _LONGEST_PAUSE

    def _talking(self, timeout: float | None) -> list[int]:
        pipes = wait([worker.pipe for worker in self._workers.values()], timeout)
        return [index for index, worker in self._workers.items() if worker.pipe in pipes]

    def _answer(self, index: int) -> None:
        worker = self._workers[index]
        if isinstance(message := worker.hear(), Loaded):
            if not self._ports:
                self._hold_ports(message)
            worker.tell(Seat(index, self.address.port, self._ports))
        else:
            worker.ready = True

    def _vacate(self, index: int, cause: Error) -> None:
        _log.warning("%s: starting another", cause)
        worker = self._workers[index]
        worker.reap(NEVER.within(_EXIT_SECONDS))
        del self._workers[index]
        lasted = worker.ready and monotonic() - worker.started > _LONGEST_PAUSE
        pause = 0 if lasted else min(max(2 * self._pauses[index], _FIRST_PAUSE), _LONGEST_PAUSE)
        self._pauses[index], self._vacant[index] = pause, monotonic() + pause

    def _hold_ports(self, loaded: Loaded) -> None:
        """A fixed data port begins a run: the workers' data ports, and then their own for gRPC."""
        host, count, first = loaded.address.host, self._plan.workers, loaded.data_port
        self.address = Address(host, self._hold(loaded.address))
        wanted = [first and first + count + index for index in range(count)]
        self._ports = tuple(self._hold(Address(host, port)) for port in wanted)

    def _hold(self, address: Address) -> int:
        """Keep a port for the workers, also between one and the next, without listening on it."""
        host = address.numeric()
        self._held.append(sock := socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((host, address.port))
        except (OSError, OverflowError) as error:
            raise UnavailableError(f"cannot listen on {address}: {error}") from None
        # Only now, or it would join the workers of another server in silence.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        return int(sock.getsockname()[1])

    def close(self) -> None:
        """Drain the workers. Another interrupt kills them."""
        workers = list(self._workers.values())
        try:
            for worker in workers:
                worker.ask_to_stop()
            deadline = NEVER.within(self._plan.grace + _EXIT_SECONDS)
            for worker in workers:
                worker.reap(deadline)
        finally:
            for worker in workers:
                worker.reap(NEVER.within(0))
            for sock in self._held:
                sock.close()

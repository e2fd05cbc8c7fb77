"""One worker process, and its side of the talk with the supervisor.

It gets a Plan, and answers Loaded. It then gets a Seat, and answers with that once it listens.
Either answer may be an Error instead. Only the two processes ever hold the socket between them.
"""

import contextlib
import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import NamedTuple

from ..transport import errors, forks
from ..transport.address import Address
from ..transport.errors import Error
from .loading import App, load_one_of
from .seat import Seat
from .server import Server
from .settings import ServerOptions


class Plan(NamedTuple):
    app: App
    address: str | None
    workers: int
    options: ServerOptions
    grace: float


class Loaded(NamedTuple):
    """What the application's own settings and the plan's come to."""

    address: Address
    data_port: int


def main() -> None:
    os.set_inheritable(fd := int(sys.argv[1]), False)
    supervisor = forks.in_child(Connection(fd), Connection.close)
    try:
        plan: Plan = supervisor.recv()
        server = load_one_of(plan.workers, plan.app, plan.address, plan.options)
        data = server._settings.data_address
        supervisor.send(Loaded(server._settings.address, 0 if data is None else data.port))
        seat: Seat = supervisor.recv()
        server._take_seat(seat)
        server.start()
    except Error as error:
        with contextlib.suppress(ConnectionError):
            supervisor.send(errors.summary(error))
        sys.exit(1)
    threading.Thread(None, _follow, args=(supervisor, seat, server, plan), daemon=True).start()
    server.serve(plan.grace)


def _follow(supervisor: Connection, seat: Seat, server: Server, plan: Plan) -> None:
    """Stop when the supervisor hangs up, as it also does by being killed."""
    with contextlib.suppress(EOFError, OSError):
        supervisor.send(seat)
        supervisor.recv()
    server.stop(plan.grace)

"""gRPC for a forked child, where grpcio is unsafe: a fresh process makes the RPCs for it.

Each RPC gets a socket, whose first frame describes it. Later frames carry one message each, and
the last one in each direction carries None or an error.
"""

import contextlib
import dataclasses
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import Any

from ..protos import tensorwire_pb2 as pb
from ..transport import errors, forks
from ..transport.address import Address
from ..transport.deadline import NEVER, Deadline
from ..transport.encode import encode
from ..transport.errors import Error, UnavailableError
from ..transport.finalizers import when_gone
from ..transport.form import Form
from ..transport.grpc_forks import GRPCIO
from ..transport.head import Head
from ..transport.interrupts import raise_if_interrupt
from ..transport.links.sockets import SocketLink
from ..transport.memory.budget import Budget
from ..transport.memory.notices import receive_with_fd
from ..transport.message import Message
from ..transport.security import TLS
from ..transport.workers import WORKERS
from .channel import DirectChannel, Rpc
from .rpcs import Headers
from .settings import Settings

_FORM = Form()
_BUDGET = Budget(sys.maxsize)  # gRPC has limited each message already.


class _Helper:
    """The process. It ends when its standard input does, which is when we do."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def dial(self) -> SocketLink:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._process is None or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        return SocketLink(forks.own(ours))

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as relay; relay.main()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self._control = forks.own(ours)
        self._control.setblocking(True)


_HELPER = forks.in_child(_Helper(), _Helper.__init__)


class RelayedChannel:
    def __init__(self, settings: Settings, foreign: bool) -> None:
        files = dataclasses.astuple(settings.tls) if settings.tls else ()
        tls = [file and os.fspath(file) for file in files]
        self._key = json.dumps(
            [os.urandom(16).hex(), settings.address, settings.authorization, tls, foreign]
        )

    def open(
        self, path: str, only: bytes | None, timeout: float | None, headers: Headers = ()
    ) -> Rpc:
        try:
            rpc = _RelayedRpc(_HELPER.dial(), NEVER.within(timeout))
        except OSError as error:
            raise UnavailableError(f"cannot start gRPC for a forked process: {error}") from None
        rpc.send(
            json.dumps([self._key, path, only is None, timeout, headers]).encode(), rpc.deadline
        )
        if only is not None:
            rpc.send(only, rpc.deadline)
        return rpc

    def close(self) -> None:
        """The helper closes the channels that it has not used for longest."""


class _RelayedRpc:
    def __init__(self, link: SocketLink, deadline: Deadline) -> None:
        self._link = link
        self.deadline = deadline
        when_gone(self, link.sock.close)

    def send(self, data: bytes | None, deadline: Deadline) -> bool:
        try:
            _put(self._link, data, deadline)
        except UnavailableError as error:
            raise_if_interrupt(error)
            return False
        return True

    def recv(self, expected: bool = True) -> bytes | None:
        try:
            head = self._link.recv(self.deadline)
            if head.error is None:
                data: bytes | None = _take(self._link, head, self.deadline)
                return data
        except Error as error:
            error.may_have_run = True
            raise
        raise errors.from_wire(head.error)

    def cancel(self) -> None:
        self._link.abort()


def _put(link: SocketLink, data: bytes | None, deadline: Deadline) -> None:
    link.send(encode(("item",), data), deadline)


def _take(link: SocketLink, head: Head, deadline: Deadline) -> Any:
    return link.recv_value(head, _FORM, _BUDGET, deadline)


def _get(link: SocketLink) -> Any:
    return _take(link, link.recv(NEVER), NEVER)


@functools.lru_cache(256)
def _channel(key: str) -> Any:
    _, address, authorization, files, foreign = json.loads(key)
    tls = TLS(*files) if files else None
    settings = Settings(Address(*address), tls=tls, authorization=authorization)
    channel = DirectChannel(settings, foreign)
    GRPCIO.objects.clear()  # This process never forks, and the cache decides what lives.
    return channel


def _serve(link: SocketLink) -> None:
    try:
        key, path, streams, timeout, headers = json.loads(_get(link))
        only, channel = None if streams else _get(link), _channel(key)
        channel.connect(deadline := NEVER.within(timeout))
        rpc = channel.open(path, only, deadline.remaining(), list(map(tuple, headers)))
    except Error as error:
        with contextlib.suppress(Error):
            _put_error(link, error)
        link.close()
        return
    answering = WORKERS.submit(_answer, link, rpc)
    watch = Deadline(is_cancelled=link.hung_up)
    try:
        while True:
            rpc.send(_get(link), watch)
    except Error:
        rpc.cancel()
        link.abort()
        answering.exception()
        link.close()


def _answer(link: SocketLink, rpc: Rpc) -> None:
    try:
        while (data := rpc.recv()) is not None:
            _put(link, data, NEVER)
        _put(link, None, NEVER)
    except Error as error:
        _put_error(link, error)


def _put_error(link: SocketLink, error: Error) -> None:
    frame = pb.Frame(response=pb.Response(error=errors.to_wire(error)))
    link.send(Message(frame.SerializeToString()), NEVER)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the child's to handle.
    control = socket.socket(fileno=0)
    while (received := receive_with_fd(control, 1))[0]:
        for fd in received[1]:
            WORKERS.start(
                functools.partial(_serve, SocketLink(forks.own(socket.socket(fileno=fd))))
            )
    os._exit(0)

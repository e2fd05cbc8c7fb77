"""grpcio stays with the process that started it.

Its own fork handlers revive its threads in a child. If an RPC was under way, those abort or hang
the child, even one that never touches gRPC. So the handlers are kept off, and what a child needs
of them is done here.
"""

import contextlib
import ctypes
import os
import socket
import sys
from collections.abc import Iterator

from . import forks
from .errors import UnsupportedError
from .finalizers import when_gone
from .limits import SILENCE
from .shortage import check_room

# Milliseconds. gRPC gives it to its sockets as TCP_USER_TIMEOUT. It is odd so that it marks them.
KEEPALIVE_TIMEOUT = 1000 * SILENCE + 13

_SWITCH = "GRPC_ENABLE_FORK_SUPPORT"
_CORE_DESCRIPTORS = 6
_CORE_THREADS = 3 + min(max(os.cpu_count() or 1, 4), 16)


class Grpcio:
    def __init__(self) -> None:
        self.usable = True  # False in a child of a process that had started it.
        self.objects: set[object] = set()  # A child must not so much as free these.
        self._started = False
        forks.in_child(self, Grpcio._after_fork)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Make each channel and server in this. gRPC reads its switch once, for the first."""
        if not self.usable:
            raise UnsupportedError(
                "gRPC cannot start in a process that was forked after its parent had connected "
                'or served: fork earlier, or use the start method "spawn"'
            )
        if not self.objects:  # Its core starts now, and aborts the process if it lacks anything.
            check_room(_CORE_DESCRIPTORS, _CORE_THREADS)
        with forks.LOCK:
            ours = not self._started and _SWITCH not in os.environ
            self._started = True
            if ours:
                os.environ[_SWITCH] = "0"
            try:
                yield
            finally:
                if ours:
                    del os.environ[_SWITCH]  # Programs that this one runs keep their default.

    def adopt(self, owner: object, held: object) -> None:
        """Free an object of grpcio's on a thread of ours, once `owner` has gone.

        Its finalizer is Python code, which would swallow a Ctrl-C on the main thread.
        """
        when_gone(owner, self._release, held)

    def _release(self, held: object) -> None:
        if not self.usable:
            self.objects.add(held)

    def _after_fork(self) -> None:
        if self._started and self.usable:
            self.usable = False
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.objects))  # Not at exit either.
            if sys.platform == "linux":
                _disown_sockets()


def _disown_sockets() -> None:
    """Left open, they would hide the parent's death from its peers, and keep its port.

    Their numbers stay taken, because gRPC's objects still have them.
    """
    with open(os.devnull, "rb") as nothing:
        for fd in map(int, os.listdir("/proc/self/fd")):
            if _user_timeout(fd) == KEEPALIVE_TIMEOUT:
                os.dup2(nothing.fileno(), fd, inheritable=False)


def _user_timeout(fd: int) -> int:
    """Through libc: a socket object could change whether the parent's descriptor blocks."""
    value, size = ctypes.c_int(), ctypes.c_int(4)
    option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
    ctypes.pythonapi.getsockopt(fd, *option, ctypes.byref(value), ctypes.byref(size))
    return value.value


GRPCIO = Grpcio()

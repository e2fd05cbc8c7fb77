"""Finding out when forked children can no longer read the shared blocks that they inherited.

This process always holds a token: a lock on one byte of a file, which lasts for as long as any
process has a certain mapping of that file. A fork copies the mapping, and this process then moves
on to the next byte. So the children that share a byte are one generation, and the kernel frees the
byte when the last of them has ended, or has dropped all the tensors that it inherited. Unlike a
pipe, a mapping stays with a child that closes all its descriptors.
"""

import contextlib
import fcntl
import mmap
import os
import struct
import weakref
from functools import partial

from .. import forks
from ..errors import Error
from ..steward import STEWARD
from ..workers import WORKERS
from . import libc
from .block import PAGE, SEGMENT_SHIFT, Home, Lease

# Linux's commands for locks that belong to an open file, and not to a process.
_TEST, _TAKE, _WAIT = 36, 37, 38
_FLOCK = struct.Struct("hhqqi4x")


def _lock(fd: int, command: int, first: int, last: int) -> int | None:
    """For _TEST, a byte of the range that somebody else has locked, if there is one."""
    request = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, first, last + 1 - first, 0)
    kind, _, start, _, _ = _FLOCK.unpack(fcntl.fcntl(fd, command, request))
    return None if kind == fcntl.F_UNLCK else int(start)


class Children:
    def __init__(self) -> None:
        self._fd: int | None = None
        self._token: object = None
        self._generation = 0  # This first one has no token, so nothing tells when it has gone.
        self._marked: list[Lease] = []  # For the fork that is under way.
        self._awaited: dict[int, set[weakref.ref[Home]]] = {}  # By generation.

    def start(self) -> None:
        """Call this before mapping memory that a child could inherit. Not on the main thread."""
        with forks.LOCK:
            if self._token is None:
                self._renew()

    def _renew(self) -> None:
        """If this fails, later children join the last generation, which then lasts longer."""
        with forks.LOCK, contextlib.suppress(OSError):
            if self._fd is None:
                self._fd = libc.memfd_create("forks-of-tensorwire", 1)  # 1 is MFD_CLOEXEC.
            generation = self._generation + 1
            with open(f"/proc/self/fd/{self._fd}", "r+b", buffering=0) as file:
                _lock(file.fileno(), _TAKE, generation, generation)
                self._token = libc.map_file(file.fileno(), PAGE, mmap.MAP_PRIVATE, protection=0)
            self._generation = generation
            self._marked = []

    def mark(self, home: Home) -> set[int]:
        """Just before a fork: mark the pool's live blocks. Gives the numbers of their segments."""
        now = self._generation
        owners = [(lease, lease()) for lease in home.leases.values()]
        # One that has a token came from this process's own parent, and is frozen already.
        live = [lease for lease, each in owners if each is not None and not hasattr(each, "token")]
        for lease in live:
            lease.generations = (lease.generations or (now, now))[0], now
        if live:
            self._marked += live
            STEWARD.soon(self._renew)  # It waits for the lock, and so for the fork.
        return {lease.block >> SEGMENT_SHIFT for lease in live}

    def forget(self, home: Home) -> None:
        """In a child: a block that dies here is no longer this process's concern."""
        home.inherited.clear()
        home.leases = {block: each for block, each in home.leases.items() if each() is not None}
        home.released.clear()
        for lease in home.leases.values():
            lease.generations = None
        home.enlisted = True  # So it never asks to be tended.

    def reclaim(self, home: Home) -> None:
        """Release the dead blocks that no child has any more. The pool is enlisted for the rest."""
        with forks.LOCK:
            for generations in list(home.inherited):
                if self._have_gone(*generations, home):
                    for lease in home.inherited.pop(generations):
                        lease.generations = None
                        home.released.append(lease)

    def _have_gone(self, first: int, last: int, home: Home) -> bool:
        if self._fd is None or not first:
            return False
        if (living := _lock(self._fd, _TEST, first, last)) is None:
            return True
        with contextlib.suppress(Error):  # Without a thread, the pool's next tick asks again.
            if living not in self._awaited:
                WORKERS.start(partial(self._await, self._fd, living))
            self._awaited.setdefault(living, set()).add(weakref.ref(home))
        return False

    def _await(self, fd: int, generation: int) -> None:
        _lock(fd, _WAIT, generation, generation)
        with forks.LOCK:
            homes = self._awaited.pop(generation)
        for reference in homes:
            if (home := reference()) is not None:
                STEWARD.soon(partial(STEWARD.add, home))

    def _after_fork(self) -> None:
        for lease in self._marked:
            if (owner := lease()) is not None:
                owner.token = self._token
        if self._fd is not None:
            os.close(self._fd)
        Children.__init__(self)


CHILDREN = forks.in_child(Children(), Children._after_fork)

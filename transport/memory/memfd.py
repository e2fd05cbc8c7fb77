"""Sealed anonymous files: no name to leak, no /dev/shm limit, and no SIGBUS."""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Iterator
from typing import Any

from . import libc
from .block import PAGE
from .notices import Notices

# Linux's own numbers. A Python that was built against an old libc, as conda's are, has no names
# for them, and no os.memfd_create.
_CLOEXEC, _ALLOW_SEALING = 0x1, 0x2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW, _SEAL_FUTURE_WRITE = 0x1, 0x2, 0x4, 0x10


def create(size: int) -> int:
    fd = libc.memfd_create("tensorwire", _CLOEXEC | _ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def seal(fd: int, against_writers: bool = False) -> None:
    seals = _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEAL
    fcntl.fcntl(fd, _ADD_SEALS, seals | _SEAL_FUTURE_WRITE * against_writers)


@contextlib.contextmanager
def shared(size: int, notices: Notices, number: int) -> Iterator[int]:
    """A new segment to map. The peer hears of it before any frame can name it."""
    fd = create(size)
    try:
        seal(fd)
        yield fd
        notices.send_now(fd, added=number)
    finally:
        os.close(fd)


def punch(buffer: Any, start: int, end: int) -> None:
    """Give pages of a shared mapping back to the system, for every process."""
    libc.advise(buffer, start, end, mmap.MADV_REMOVE)


def is_sealed_against_writers(fd: int) -> bool:
    return bool(fcntl.fcntl(fd, _GET_SEALS) & _SEAL_FUTURE_WRITE)


def checked_size(fd: int) -> int:
    """The size of a peer's file, if it is one that can never fault under a mapping."""
    if not fcntl.fcntl(fd, _GET_SEALS) & _SEAL_SHRINK:
        raise OSError("it is not sealed against shrinking")
    if os.fstatvfs(fd).f_bsize > PAGE:
        raise OSError("it is made of huge pages, which can run out")
    return os.fstat(fd).st_size


class Mapping:
    """A shared mapping that can turn copy-on-write where it stands, before a fork.

    The second mapping is made now so that no descriptor has to be kept for it.
    """

    def __init__(self, fd: int, size: int) -> None:
        self.buffer: Any = libc.map_file(fd, size, mmap.MAP_SHARED)
        self._private = libc.map_file(fd, size, mmap.MAP_PRIVATE, protection=0)
        self._shared = self.buffer
        self.frozen = False

    def freeze(self) -> None:
        """Keep this process's writes to itself from now on.

        It still reads the file wherever it has not written, so a block's pages must not change
        while it lives. After an interrupt, this may be called again.
        """
        if self._shared is self.buffer:
            self._shared = libc.duplicate(self.buffer)
        self.frozen = True
        libc.replace(self.buffer, self._private)

    def forget_writes(self, start: int, end: int) -> None:
        """Give back the pages that this process has written since it was frozen."""
        libc.advise(self.buffer, start, end, mmap.MADV_DONTNEED)

    def discard(self, start: int, end: int) -> None:
        """Give pages back to the system, for every process."""
        if self.frozen:
            self.forget_writes(start, end)
        if self._shared is not None:
            punch(self._shared, start, end)

    def resident(self, start: int, end: int) -> int:
        return libc.resident(memoryview(self._shared or self.buffer)[start:end])

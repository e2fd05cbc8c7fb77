"""The pool for bytes that arrive through a socket: memory of this process alone."""

import contextlib
import mmap
import sys

from .. import forks
from ..errors import ResourceExhaustedError
from ..limits import format_size
from .arena import Arena, Segment
from .block import Block
from .budget import Budget
from .libc import MAP_NORESERVE


class _Segment(Segment):
    def discard(self, start: int, end: int) -> None:
        with contextlib.suppress(OSError):  # Refused for locked pages.
            self.buffer.madvise(mmap.MADV_DONTNEED, start, end - start)


class PrivateArena(Arena[_Segment]):
    kind = "private"

    def __init__(self) -> None:
        super().__init__(sys.maxsize)
        forks.in_child(self, lambda arena: setattr(arena, "enlisted", False))

    def _map(self, number: int, size: int) -> _Segment:
        buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        with contextlib.suppress(AttributeError, OSError):  # Linux only, and optional there.
            buffer.madvise(mmap.MADV_HUGEPAGE)
        return _Segment(number, buffer)

    def allocate(self, size: int, expected: int = 0, budget: Budget | None = None) -> Block:
        """A block with old contents. It counts against `budget`, which must have room taken."""
        if (owner := self._take_leased(size, max(size, expected), budget)) is None:
            raise ResourceExhaustedError(f"the system refused {format_size(size)} of memory")
        return owner


PRIVATE = PrivateArena()

"""The pool for bytes that arrive through a socket: memory of this process alone."""

import contextlib
import mmap
import sys
from typing import Any

from .. import forks
from ..errors import ResourceExhaustedError
from ..limits import format_size
from .arena import Arena
from .block import Block, Budget, lease
from .libc import MAP_NORESERVE


class PrivateArena(Arena):
    kind = "private"

    def __init__(self) -> None:
        super().__init__(sys.maxsize)
        forks.in_child(self, lambda arena: setattr(arena, "enlisted", False))

    def _map(self, number: int, size: int) -> Any:
        buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        with contextlib.suppress(AttributeError, OSError):  # Linux only, and optional there.
            buffer.madvise(mmap.MADV_HUGEPAGE)
        return buffer

    def _discard(self, buffer: Any, start: int, end: int) -> None:
        with contextlib.suppress(OSError):  # Refused for locked pages.
            buffer.madvise(mmap.MADV_DONTNEED, start, end - start)

    def allocate(self, size: int, expected: int = 0, budget: Budget | None = None) -> Block:
        """A block with old contents. Its size goes back to `budget` when it dies."""
        taken = self.take(size, max(size, expected))
        if taken is None:
            raise ResourceExhaustedError(f"the system refused {format_size(size)} of memory")
        return lease(taken[1], taken[0], size, self, budget)


PRIVATE = PrivateArena()

"""The owner of a received tensor's memory, and the budget that it counts against."""

import mmap
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import forks
from ..deadline import NEVER, Deadline
from ..errors import ResourceExhaustedError
from ..limits import format_size
from ..steward import Chore
from .transfers import TRANSFERS

PAGE = mmap.PAGESIZE
# A block's id is (segment << SEGMENT_SHIFT) | offset.
SEGMENT_SHIFT = 44
OFFSET_MASK = (1 << SEGMENT_SHIFT) - 1
# Set in a reported id: a forked process may still read the block.
ABANDONED = 1
# Set in the id of a part that is in GPU memory, or in a vault.
ON_GPU, BORROWED = 2, 4
FLAGS = 63
# Segments from this number on hold loans.
FIRST_LENT = 1 << 19

_BYTE = np.dtype(np.uint8)


def whole_pages(size: int) -> int:
    return size + -size % PAGE


class Budget:
    """Bounds the received bytes that are alive at one time."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.returned: deque[int] = deque()  # Finalizers append here.
        self._held = 0

    def held(self) -> int:
        self.take(())
        return self._held

    def take(self, sizes: Sequence[int], deadline: Deadline = NEVER) -> int:
        """Returns the bytes taken. It waits only for room that a stalled peer holds."""
        size = 0
        for part in sizes:
            size += part + -part % PAGE
        if self._try(size) and not TRANSFERS.make_room(self, partial(self._try, size), deadline):
            raise ResourceExhaustedError(
                f"no room for {format_size(size)}: the receiver holds "
                f"{format_size(self._held)}, and its max_memory is {format_size(self.limit)}"
            )
        return size

    def _try(self, size: int) -> int:
        """Take `size` bytes, or return how many are lacking."""
        with forks.LOCK:
            while self.returned:
                self._held -= self.returned.popleft()
            if self._held + size > self.limit:
                return self._held + size - self.limit
            self._held += size
            return 0


class Home(Chore):
    """Where blocks come from. Their ids are appended to `released` when they die."""

    kind: str

    def __init__(self) -> None:
        self.released: deque[int] = deque()


class Block(np.ndarray[Any, np.dtype[np.uint8]]):
    """The bytes of one part. Every array that is built on them keeps this object alive.

    NumPy shortens a chain of views only while their types match, so a subclass on a buffer that
    is not itself an array stays the base of all of them, and holds the only finalizer.
    """

    __slots__ = ("label", "lease")
    label: Any  # For live_tensors().
    lease: tuple[Home, int, Budget | None]

    def __del__(self) -> None:
        try:
            home, block, budget = self.lease
        except AttributeError:  # A slice of a block.
            return
        if budget is not None:
            budget.returned.append(self.size + -self.size % PAGE)
        home.released.append(block)
        if not home.enlisted:
            home.enlist()


def lease(buffer: Any, block: int, size: int, home: Home, budget: Budget | None) -> Block:
    owner = Block(size, _BYTE, buffer, block & OFFSET_MASK)
    owner.lease = home, block, budget
    return owner

"""The owner of a received tensor's memory, and the pool's record of it."""

from collections import deque
from typing import Any

import numpy as np

from .. import forks
from ..finalizers import when_gone
from ..steward import Chore
from .budget import PAGE as PAGE
from .budget import Budget, Charge

# A block's id is (segment << SEGMENT_SHIFT) | offset.
SEGMENT_SHIFT = 44
OFFSET_MASK = (1 << SEGMENT_SHIFT) - 1
# Set in a reported id: the block is free, but its segment or vault must not be written again.
RETIRE = 1
# Set in the id of a part that is in GPU memory, or in a vault.
ON_GPU, BORROWED = 2, 4
FLAGS = 63
# Segments from this number on hold loans.
FIRST_LENT = 1 << 19

_BYTE = np.dtype(np.uint8)


def whole_pages(size: int) -> int:
    return size + -size % PAGE


class Lease(Charge):
    """A weak reference to a Block. When that dies, Python appends this to its pool's `released`.

    Unlike a finalizer, that runs no Python code which an interrupt could cut short.
    """

    block = 0
    watched = False  # Its end also wakes the pool.
    generations: tuple[int, int] | None = None  # The first and last children that inherited it.


class Block(np.ndarray[Any, np.dtype[np.uint8]]):
    """The bytes of one part. Every array that is built on them keeps this object alive.

    NumPy shortens a chain of views only while their types match, so a subclass on a buffer that
    is not itself an array stays the base of all of them.
    """

    __slots__ = ("home", "id", "label", "token")
    home: "Home"
    id: int
    label: Any  # For live_tensors().
    token: object  # In a forked child. See children.py.


class Home(Chore):
    """A pool that blocks come from. Call its private methods under forks.LOCK."""

    kind: str

    def __init__(self) -> None:
        self.leases: dict[int, Lease] = {}  # By block, the oldest first.
        self.released: deque[Lease] = deque()
        # Blocks that have died here, by the generations of children that may still read them.
        self.inherited: dict[tuple[int, int], list[Lease]] = {}

    def _lease(
        self, block: int, buffer: Any, offset: int, size: int, budget: Budget | None = None
    ) -> Block:
        if not self.enlisted:
            self.enlist()
        owner = Block(size, _BYTE, buffer, offset)
        owner.home, owner.id = self, block
        lease = Lease(owner, self.released.append)
        lease.block, lease.size = block, size + -size % PAGE
        self.leases[block] = lease
        if budget is not None:
            budget.charges.append(lease)
        return owner

    def _free(self, block: int) -> None:
        """The block has died. After an interrupt this is called again, which must do no harm."""
        raise NotImplementedError

    def _reap(self) -> None:
        released, leases = self.released, self.leases
        while released:
            lease = released[0]
            if lease.generations is not None:
                self.inherited.setdefault(lease.generations, []).append(lease)
            elif leases.get(lease.block) is lease:
                self._free(lease.block)
                del leases[lease.block]
            released.popleft()

    def leased(self) -> int:
        """The bytes of the blocks that are alive here, or perhaps in a forked child."""
        with forks.LOCK:
            self._reap()
            return sum(lease.size for lease in self.leases.values())

    def rest(self) -> bool:
        with forks.LOCK:
            for lease in reversed(self.leases.values()):
                if lease.watched:  # Then so are all the older ones.
                    break
                lease.watched = True
                if (owner := lease()) is not None:
                    when_gone(owner, self.enlist)
            return not self.released

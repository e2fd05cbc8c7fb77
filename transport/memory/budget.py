"""The limit on the received bytes that are alive at one time."""

import mmap
import weakref
from collections.abc import Callable, Sequence
from time import monotonic, sleep
from typing import Any

from .. import forks
from ..deadline import NEVER, Deadline
from ..errors import ResourceExhaustedError
from ..limits import SILENCE, format_size
from ..workers import shielded
from .transfers import TRANSFERS

PAGE = mmap.PAGESIZE
_FEW_CHARGES = 64
_FIRST_NAP, _LONGEST_NAP = 0.001, 0.05
_FIRST_WAIT = 0.01  # Room that was taken just now may not be known as a transfer yet.


class Charge(weakref.ref[Any]):
    """Bytes that count against a budget for as long as some object lives, or until `size` is 0."""

    size = 0


class Budget:
    """Nothing has to tell it that a charge has ended, so no interrupt can make it lose room.

    It keeps an upper bound, and counts its charges again only when that bound is in the way.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.charges: list[Charge] = []  # Add to it only under forks.LOCK.
        self._at_most = 0
        self._recount_at = _FEW_CHARGES
        self.waiting: dict[int, Charge] = {}  # By their ids, in order of arrival.
        forks.in_child(self, lambda budget: budget.waiting.clear())

    def held(self) -> int:
        with forks.LOCK:
            self._recount()
            return self._at_most

    def take(
        self,
        sizes: Sequence[int],
        holder: object,
        deadline: Deadline = NEVER,
        has_left: Callable[[], bool] = lambda: False,
    ) -> Charge:
        """Room for blocks of these sizes. It waits for transfers, unless the sender `has_left`.

        A block that is then leased with this budget carries its own charge, so lower this one.
        """
        charge = Charge(holder)
        size = 0
        for part in sizes:
            size += part + -part % PAGE
        charge.size = size
        if self._try(charge) and not shielded(self._wait, charge, deadline, has_left):
            raise ResourceExhaustedError(
                f"no room for {format_size(size)}: the receiver holds "
                f"{format_size(self._at_most)}, and its max_memory is {format_size(self.limit)}"
            )
        return charge

    def _wait(self, charge: Charge, deadline: Deadline, has_left: Callable[[], bool]) -> bool:
        """Whether the charge was added. It is refused if no transfer holds the room that it lacks.

        A transfer that ends passes its room on to a handler, so the wait lasts a while longer.
        """
        until, nap = monotonic() + _FIRST_WAIT, _FIRST_NAP
        self.waiting[id(charge)] = charge
        try:
            while missing := self._try(charge):
                now = monotonic()
                if TRANSFERS.make_room(self, missing - self._promised(charge), now):
                    until = now + SILENCE
                if now > until or has_left():
                    return False
                sleep(min(nap, deadline.check()))
                nap = min(2 * nap, _LONGEST_NAP)
            return True
        finally:
            self.waiting.pop(id(charge), None)

    def _promised(self, charge: Charge) -> int:
        """The free bytes that those who came before this charge are about to take."""
        promised = 0
        for earlier in self.waiting.copy().values():
            if earlier is charge:
                break
            if self._at_most + promised + earlier.size <= self.limit:
                promised += earlier.size
        return promised

    def _try(self, charge: Charge) -> int:
        """Add the charge, or return how many bytes are lacking."""
        with forks.LOCK:
            full = self._at_most + charge.size > self.limit
            if full or self.waiting or len(self.charges) > self._recount_at:
                self._recount()
                needed = self._at_most + self._promised(charge) + charge.size
                if needed > self.limit:
                    return needed - self.limit
                self.waiting.pop(id(charge), None)
            self._at_most += charge.size
            self.charges.append(charge)
            return 0

    def _recount(self) -> None:
        self.charges = [each for each in self.charges if each.size and each() is not None]
        self._at_most = sum([each.size for each in self.charges])
        self._recount_at = 2 * len(self.charges) + _FEW_CHARGES

"""The limit on the received bytes that are alive at one time."""

import mmap
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from .. import forks
from ..deadline import NEVER, Deadline
from ..errors import ResourceExhaustedError
from ..limits import format_size
from ..workers import shielded
from .transfers import TRANSFERS

PAGE = mmap.PAGESIZE
_FEW_CHARGES = 64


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

    def held(self) -> int:
        with forks.LOCK:
            self._recount()
            return self._at_most

    def take(self, sizes: Sequence[int], holder: object, deadline: Deadline = NEVER) -> Charge:
        """Room for blocks of these sizes. It waits only for room that a stalled peer holds.

        A block that is then leased with this budget carries its own charge, so lower this one.
        """
        charge = Charge(holder)
        size = 0
        for part in sizes:
            size += part + -part % PAGE
        charge.size = size
        if self._try(charge) and not shielded(
            TRANSFERS.make_room, self, partial(self._try, charge), deadline
        ):
            raise ResourceExhaustedError(
                f"no room for {format_size(size)}: the receiver holds "
                f"{format_size(self._at_most)}, and its max_memory is {format_size(self.limit)}"
            )
        return charge

    def _try(self, charge: Charge) -> int:
        """Add the charge, or return how many bytes are lacking."""
        with forks.LOCK:
            if self._at_most + charge.size > self.limit or len(self.charges) > self._recount_at:
                self._recount()
                if self._at_most + charge.size > self.limit:
                    return self._at_most + charge.size - self.limit
            self._at_most += charge.size
            self.charges.append(charge)
            return 0

    def _recount(self) -> None:
        self.charges = [each for each in self.charges if each.size and each() is not None]
        self._at_most = sum([each.size for each in self.charges])
        self._recount_at = 2 * len(self.charges) + _FEW_CHARGES

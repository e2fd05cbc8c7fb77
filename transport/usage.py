"""What the transport of this process holds, and where it had to take a slower way."""

import weakref
from collections import Counter
from typing import Protocol

from . import forks


class Pool(Protocol):
    kind: str

    def usage(self) -> tuple[int, int]:
        """Bytes in use, and bytes kept ready for reuse."""


KINDS = ("private", "shared_out", "shared_in", "store", "gpu", "gpu_export")
# By the lane that was not used, and the reason.
FALLBACKS: Counter[tuple[str, str]] = Counter()
_POOLS: weakref.WeakSet[Pool] = weakref.WeakSet()


def register(pool: Pool) -> None:
    with forks.LOCK:
        _POOLS.add(pool)


def summarize(pools: "list[Pool] | None" = None) -> dict[str, dict[str, int]]:
    if pools is None:
        with forks.LOCK:
            pools = list(_POOLS)
    totals = {kind: {"in_use": 0, "idle": 0} for kind in KINDS}
    for pool in pools:
        in_use, idle = pool.usage()
        totals[pool.kind]["in_use"] += in_use
        totals[pool.kind]["idle"] += idle
    return totals

"""What the transport of this process holds, and where it had to take a slower way."""

import weakref
from collections import Counter
from typing import Protocol


class Pool(Protocol):
    kind: str

    def usage(self) -> tuple[int, int]:
        """Bytes in use, and bytes kept ready for reuse."""


KINDS = ("private", "shared_out", "shared_in", "store", "gpu", "gpu_export")
# By the lane that was not used, and the reason.
FALLBACKS: Counter[tuple[str, str]] = Counter()
_POOLS: set[weakref.ref[Pool]] = set()


def register(pool: Pool) -> None:
    _POOLS.add(weakref.ref(pool, _POOLS.discard))


def summarize(pools: "list[Pool] | None" = None) -> dict[str, dict[str, int]]:
    if pools is None:
        pools = [pool for reference in _POOLS.copy() if (pool := reference()) is not None]
    totals = {kind: {"in_use": 0, "idle": 0} for kind in KINDS}
    for pool in pools:
        in_use, idle = pool.usage()
        totals[pool.kind]["in_use"] += in_use
        totals[pool.kind]["idle"] += idle
    return totals

"""Finding what holds the transport's memory."""

import gc
import os
import sys
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from . import places, usage
from .dtypes import Array
from .gpu.pool import Owner
from .memory.block import Block
from .workers import shielded

_OURS = __name__.partition(".")[0] + "."


class LiveTensor(NamedTuple):
    """Memory that a tensor, or any view of it, keeps from being reused."""

    name: str  # Its place in the value that it came in, such as result["logits"].
    shape: tuple[int, ...] | None  # None if several tensors share the memory.
    dtype: str | None
    nbytes: int
    pool: str
    where: str | None  # The call or the handler that received it, if tracking was on.


class _Tracking:
    on = os.environ.get("TENSORWIRE_TRACK", "") not in ("", "0")


TRACKING = _Tracking()


def track_tensors(on: bool = True) -> None:
    """Record where tensors are received from now on, as TENSORWIRE_TRACK=1 does from the start."""
    TRACKING.on = on


def where() -> str | None:
    """The innermost line of the user's code, if tracking is on."""
    if not TRACKING.on:
        return None
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def owner_of(array: Any) -> Any:
    while array is not None and type(array) not in (Block, Owner):
        array = array.base if type(array) is np.ndarray else getattr(array, "owner", None)
    return array


def label(part: Array, plan: Any, number: Any, where: str | None) -> None:
    if (owner := owner_of(part)) is not None and not hasattr(owner, "label"):
        owner.label = plan, number, where


def label_all(parts: list[Any], plan: Any, where: str | None, skip: Container[int] = ()) -> None:
    for number in range(1, len(parts)):
        if type(parts[number]) is Block:
            parts[number].label = plan, number, where
        elif number not in skip:
            label(parts[number], plan, number, where)


def live_tensors() -> list[LiveTensor]:
    """Received tensors and loans that hold pooled memory, largest first.

    Small ones are copied out when they arrive, and hold none. This looks through every object
    of the process, so that calls need keep no list.
    """
    owners = [item for item in gc.get_objects() if type(item) in (Block, Owner)]
    found = [_describe(owner) for owner in owners if hasattr(owner, "label")]
    return sorted(found, key=lambda tensor: -tensor.nbytes)


def _describe(owner: Any) -> LiveTensor:
    plan, number, where = owner.label
    pool = "gpu" if type(owner) is Owner else owner.home.kind
    if plan is None:
        return LiveTensor("loan", number[0], number[1].name, owner.size, pool, where)
    leaves = [leaf for leaf in plan.leaves if leaf.part == number]
    if len(leaves) > 1 or leaves[0].end + 4096 <= owner.size:
        return LiveTensor(plan.root, None, None, owner.size, pool, where)
    name = places.spell(plan.root, leaves[0].path)
    return LiveTensor(name, leaves[0].shape, leaves[0].dtype.name, owner.size, pool, where)


def memory_stats() -> dict[str, Any]:
    """The bytes "in_use" and "idle" in each of this process's "pools", and their totals."""
    pools = shielded(usage.summarize)
    totals = {state: sum(pool[state] for pool in pools.values()) for state in ("in_use", "idle")}
    return {**totals, "pools": pools}

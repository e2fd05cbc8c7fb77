"""Keeping a small tensor from pinning the large stored version that it came in.

A vault is sealed, so none of its pages can be given back while one tensor is left on it.
"""

from typing import Any

from ..limits import MiB
from .block import Block
from .budget import Budget
from .copying import copy_all
from .private import PRIVATE

# When most of a version is read, its parts are copied only if they are under this share of it,
_SMALL_SHARE = 1 / 64
# and only up to this share and this many bytes in all, the smallest first.
_COPIED_SHARE, _MOST_COPIED = 1 / 32, 8 * MiB


def copy_small_parts(parts: list[Any], borrowed: list[int], budget: Budget) -> None:
    """Replace those that would pin much more than the value needs. `budget` has room taken."""
    numbers = [number for number in borrowed if type(parts[number].base) is Block]  # Not on a GPU.
    if not numbers:
        return
    version = max(len(parts[number].base) for number in numbers)
    if 2 * sum(len(parts[number]) for number in numbers) >= version:
        by_size = sorted((len(parts[number]), number) for number in numbers)
        room, numbers = min(_COPIED_SHARE * version, _MOST_COPIED), []
        for size, number in by_size:
            if size >= _SMALL_SHARE * version or (room := room - size) < 0:
                break
            numbers.append(number)
    total = sum(len(parts[number]) for number in numbers)
    copies = [(PRIVATE.allocate(len(parts[n]), total, budget), parts[n]) for n in numbers]
    copy_all(list(copies), total)
    for number, (copy, _) in zip(numbers, copies, strict=True):
        parts[number] = copy

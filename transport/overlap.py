"""Targets that share memory, and whether they can all hold what came for them.

Addresses and strides show cheaply that most targets share nothing. For the few that might, the
bytes that came decide: they are laid out in scratch memory as the targets are, and read back.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .device import CPU
from .dtypes import Array
from .gpu.copies import moved
from .limits import KiB
from .memory.copying import copy_one
from .message import to_bytes
from .tree import Path
from .view import View, address, identity, split

_COMPARED_AT_ONCE = 64 * KiB  # Both copies stay in the cache.
_GPU_RANGE = 1 << 64  # In a footprint, each GPU has a range of addresses apart from the host's.

# The bytes of a tensor: its first address, its end, the length of each unbroken run, and the
# (stride, count) of each axis that repeats the run, in rising order of stride.
_Footprint = tuple[int, int, int, tuple[tuple[int, int], ...]]
_Entry = tuple[_Footprint, Path]


def _footprint(view: View) -> _Footprint:
    array, start = view.array, address(view.array)
    if view.device.index is not None:
        start += (view.device.index + 1) * _GPU_RANGE
    if array.flags.c_contiguous:
        return start, start + array.nbytes, array.nbytes, ()
    steps = list(zip(array.strides, array.shape, strict=True))
    start += sum(stride * (count - 1) for stride, count in steps if stride < 0)
    axes = sorted((abs(stride), count) for stride, count in steps if count > 1)
    run = array.itemsize
    while axes and axes[0][0] == run:
        run *= axes.pop(0)[1]
    return _spanning(start, run, axes)


def _spanning(start: int, run: int, axes: Sequence[tuple[int, int]]) -> _Footprint:
    return start, start + run + sum(stride * (n - 1) for stride, n in axes), run, tuple(axes)


def _may_overlap_itself(footprint: _Footprint) -> bool:
    _, _, extent, axes = footprint
    for stride, count in axes:
        if stride < extent:
            return True
        extent += stride * (count - 1)
    return False


def _groups(entries: list[_Entry]) -> Iterator[list[Path]]:
    """Groups of two or more. No tensor shares a byte with one outside its group."""
    entries.sort(key=lambda entry: entry[0][0])
    first = reach = 0
    for index, ((start, end, _, _), _) in enumerate(entries):
        if start >= reach:
            if index - first > 1:
                yield from _interleaved_groups(entries[first:index])
            first = index
        if end > reach:
            reach = end
    if len(entries) - first > 1:
        yield from _interleaved_groups(entries[first:])


def _interleaved_groups(entries: list[_Entry]) -> Iterator[list[Path]]:
    """The columns of a matrix span the same addresses, but differ in their place within a row.

    So addresses are taken modulo the largest stride, which removes that axis, and grouped again.
    """
    base = entries[0][0][0]
    if period := max((axes[-1][0] for (_, _, _, axes), _ in entries if axes), default=0):
        folded = [
            (_spanning((start - base) % period, run, [a for a in axes if a[0] % period]), path)
            for (start, _, run, axes), path in entries
        ]
        if all(end <= period for (_, end, _, _), _ in folded):
            yield from _groups(folded)
            return
    yield [path for _, path in entries]


def _span(view: View) -> tuple[int, int]:
    if view.array.flags.c_contiguous:
        return (start := address(view.array)), start + view.array.nbytes
    start, end, _, _ = _footprint(view)
    return start % _GPU_RANGE, end % _GPU_RANGE


def _suspects(targets: Mapping[Path, View]) -> set[Path]:
    """The targets that are strided, or whose span meets another's. Most values have none."""
    found = {path for path, view in targets.items() if not view.array.flags.c_contiguous}
    if len(targets) > 1:
        spans = [_span(v) if v.origin is None else v.origin.span for v in targets.values()]
        paths, reach, furthest = list(targets), 0, 0
        for index in sorted(range(len(spans)), key=spans.__getitem__):
            start, end = spans[index]
            if start < reach:
                found.update((paths[furthest], paths[index]))
            if end > reach:
                reach, furthest = end, index
    return found


class Overlaps:
    """Which of some targets may share bytes. It never reads their memory."""

    @classmethod
    def among(cls, targets: Mapping[Path, View]) -> "Overlaps":
        if not (suspects := _suspects(targets)):
            return _NONE
        return cls({path: view for path, view in targets.items() if path in suspects})

    def __init__(self, targets: Mapping[Path, View]) -> None:
        self._targets = targets
        self._footprints = {path: _footprint(v) for path, v in targets.items() if v.array.size}
        entries = [(footprint, path) for path, footprint in self._footprints.items()]
        self._tangled = {path for place, path in entries if _may_overlap_itself(place)}
        self._groups = list(_groups(entries))
        self._groups += [[path] for path in self._tangled.difference(*self._groups)]

    def twins(self, came: Mapping[Path, object]) -> dict[Path, Path]:
        """For each target that nothing came for, one that came and has the very same bytes."""
        if not self._groups:
            return {}
        members = [path for group in self._groups for path in group]
        filled = {self._footprints[path]: path for path in members if path in came}
        return {
            path: filled[self._footprints[path]]
            for path in members
            if path not in came and self._footprints[path] in filled
        }

    def contested(self, came: Mapping[Path, object]) -> list[list[Path]]:
        """The groups in which some byte may be written twice."""
        if not self._groups:
            return []
        groups = ([path for path in group if path in came] for group in self._groups)
        return [group for group in groups if len(group) > 1 or self._tangled.intersection(group)]

    def distinct(self, group: list[Path]) -> dict[Path, Path]:
        """For each of `group`, the first of them that is the same tensor under another name."""
        firsts: dict[object, Path] = {}
        return {
            path: firsts.setdefault(identity(self._targets[path].array), path) for path in group
        }

    def conflict(self, group: list[Path], sources: Mapping[Path, View]) -> list[Path]:
        """Targets of `group` that would give one byte two values. Empty if there are none."""
        firsts = self.distinct(group)
        for path, first in firsts.items():
            one, other = sources[first], sources[path]
            if (one.device, identity(one.array)) == (other.device, identity(other.array)):
                continue
            if not _same_bytes(_on_host(one), _on_host(other)):
                return [first, path]
        paths = list(dict.fromkeys(firsts.values()))
        if len(paths) == 1 and paths[0] not in self._tangled:
            return []
        rehearsal = self._in_scratch(paths)
        values = {path: _on_host(sources[path]) for path in paths}
        for path, array in rehearsal.items():
            copy_one(array, values[path])
        for path, array in rehearsal.items():
            if not _same_bytes(array, values[path]):
                return [other for other in paths if _share_memory(array, rehearsal[other])]
        return []

    def _in_scratch(self, paths: list[Path]) -> dict[Path, Array]:
        """Arrays on the host that lie relative to each other as these targets do."""
        start = min(self._footprints[path][0] for path in paths)
        scratch = np.empty(max(self._footprints[path][1] for path in paths) - start, np.uint8)
        arrays = {}
        for path in paths:
            array = self._targets[path].array
            offset = address(array) - start % _GPU_RANGE
            arrays[path] = np.ndarray(array.shape, array.dtype, scratch, offset, array.strides)
        return arrays


_NONE = Overlaps({})


def _share_memory(one: Array, other: Array) -> bool:
    """NumPy's exact answer can take exponential time. With a limit, it says yes when in doubt."""
    limit: Any = 10_000
    return np.may_share_memory(one, other, max_work=limit)


def _on_host(view: View) -> Array:
    return (view if view.device.is_cpu else moved(view, CPU)).array


def _same_bytes(one: Array, other: Array) -> bool:
    """Bits are compared, not numbers: a NaN equals itself, and the two zeros differ."""
    pieces = zip(split(one, _COMPARED_AT_ONCE), split(other, _COMPARED_AT_ONCE), strict=True)
    return all(to_bytes(left) == to_bytes(right) for left, right in pieces)

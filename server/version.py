"""One version of a stored value, and building it from pieces."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..transport import dtypes, state_dicts
from ..transport.device import CPU
from ..transport.errors import InvalidArgumentError
from ..transport.gpu.copies import Pair, copy_all, moved
from ..transport.gpu.pool import padded, shaped
from ..transport.gpu.shared import SharedGpu, take_over
from ..transport.limits import SMALL, MiB, check_tensor_count
from ..transport.memo import cached_property
from ..transport.memory.vault import VAULT_FROM, Tenancy, Vaults
from ..transport.packed import Packed
from ..transport.resident import InGpu, InVault, Resident
from ..transport.tensor import view_of
from ..transport.tree import Path, map_tensors
from ..transport.view import (
    View,
    address,
    aligned_empty,
    count_elements,
    parse_shape,
    raw_bytes,
    split,
)

_GPU_CHUNK = 64 * MiB
_PER_NODE = 64
_METADATA_PER_NODE = 8  # Bytes of JSON that take about as much as a node, once they are parsed.


@dataclass
class Version:
    """Nothing changes its tensors. `content` is Packed, or a value whose tensors are Residents."""

    content: Any
    nbytes: int
    cost: int  # What it counts for against the limit.
    on_gpu: bool = False
    number: int = 0
    stamp: int = 0  # Unlike a number that a writer chose, it never comes again.

    @cached_property
    def value(self) -> Any:
        return self.content.unpack() if isinstance(self.content, Packed) else self.content


class Builder:
    """`reserve` is asked for bytes before they are allocated, and raises if the store is full."""

    def __init__(
        self, key: str, size: int | None, room: int, vaults: Vaults, reserve: Callable[[int], None]
    ) -> None:
        self.nbytes = 0
        self._key, self._vaults, self._reserve = key, vaults, reserve
        self._vault_size = 2 * room if size is None else min(size, 2 * room)
        self._tensors: list[Resident] = []
        self._tenancy: Tenancy | None = None
        self._gpus: dict[int, tuple[SharedGpu, int]] = {}
        self._unfilled: View | None = None  # Flat, the rest of the last tensor.
        self._like: int | None = None
        self._copies: list[Pair] = []
        self._on_gpu = False
        self._copies_of: Counter[int] = Counter()

    def add(self, pieces: Any) -> None:
        try:
            pieces = [
                (view_of(tensor), shape if shape is None else parse_shape(shape), like)
                for tensor, shape, like in pieces
            ]
            kept = take_over(
                view
                for view, shape, like in pieces
                if view.device.index is not None and shape == view.array.shape and like is None
            )
            for view, shape, like in pieces:
                if kept and (place := kept.pop(address(view.array), None)):
                    self._keep(view, *place)
                    continue
                if shape is not None:
                    self._begin(view, shape)
                    self._like = like
                self._write(view)
        except (TypeError, ValueError, IndexError):
            raise InvalidArgumentError("the pieces of a put are malformed") from None
        self._flush()

    def _flush(self) -> None:
        copy_all(self._copies)
        self._copies.clear()

    def _check_next(self) -> None:
        if self._unfilled is not None:
            raise InvalidArgumentError("a tensor of the put is incomplete")
        check_tensor_count(len(self._tensors) + 1)

    def _keep(self, view: View, shared: SharedGpu, offset: int) -> None:
        """A whole tensor, in the GPU memory that it arrived in."""
        self._check_next()
        self._charge(view.array.nbytes)
        kept = View(view.array, view.dtype, view.device)
        kept.weak = view.weak
        self._tensors.append(InGpu(kept, shared, offset))
        self._on_gpu = True

    def _begin(self, first: View, shape: tuple[int, ...]) -> None:
        self._check_next()
        dtype, size = first.dtype, count_elements(shape) * first.dtype.itemsize
        if not dtype.itemsize:
            self._charge(sum(map(len, first.array.ravel())) + 8 * first.array.size)
            self._tensors.append(Resident(View(first.array.astype(object), dtype)))
            return
        self._charge(size)
        resident = self._allocate(shape, dtype, size, first)
        resident.view.weak = first.weak
        self._tensors.append(resident)
        self._unfilled = resident.view.but(resident.view.array.reshape(-1), dtype)

    def _charge(self, size: int) -> None:
        self._reserve(size)
        self.nbytes += size

    def _allocate(
        self, shape: tuple[int, ...], dtype: dtypes.DType, size: int, first: View
    ) -> Resident:
        if (device := first.device.index) is not None:
            shared, offset = self._gpus.get(device, (None, 0))
            if shared is None or offset + size >= shared.segment.size:
                room = max(size, min(self.nbytes, _GPU_CHUNK))
                shared, offset = SharedGpu(device, room, audience=self._vaults), 0
            self._gpus[device], self._on_gpu = (shared, offset + padded(size)), True
            return InGpu(shaped(shared.view(offset, size), shape, dtype), shared, offset)
        if size >= SMALL and self._vault_size >= VAULT_FROM and sys.platform == "linux":
            self._tenancy = tenancy = self._tenancy or self._vaults.open(
                self._key, self._vault_size
            )
            if tenancy is not None and (start := tenancy.take(size)) is not None:
                tenancy.prepare(start)
                array = np.ndarray(shape, dtype.numpy, tenancy.owner, start)
                return InVault(View(array, dtype), tenancy, start)
        return Resident(View(aligned_empty(shape, dtype.numpy), dtype))

    def _write(self, piece: View) -> None:
        rest, count = self._unfilled, piece.array.size
        if rest is None and not piece.dtype.itemsize:
            return
        if rest is None or piece.dtype is not rest.dtype or count > rest.array.size:
            raise InvalidArgumentError("a piece of the put does not fit its tensor")
        target = rest.but(rest.array[:count].reshape(piece.array.shape), rest.dtype)
        self._copies.append((target, piece))
        self._unfilled = (
            rest.but(rest.array[count:], rest.dtype) if count < rest.array.size else None
        )
        if self._unfilled is None and self._like is not None:
            self._flush()
            self._merge(self._tensors[self._like], self._tensors[-1])

    def _merge(self, earlier: Resident, last: Resident) -> None:
        """Keep one copy, if the two are equal."""
        if earlier is not last and _equal(earlier.view, last.view):
            self._tensors[-1] = earlier
            self._charge(-last.view.array.nbytes)
            if isinstance(last, InVault):
                last.tenancy.used = last.offset

    def finish(self, skeleton: Any) -> Version:
        """The bytes of all that is no tensor are reserved here."""
        if self._unfilled is not None:
            raise InvalidArgumentError("a tensor of the put is incomplete")
        value = map_tensors(skeleton, self._tensor, "value")
        nodes, strings = _weigh(value)
        self._charge(strings)
        cost = max(self.nbytes, _PER_NODE * nodes + len(self._key))
        self._reserve(cost - self.nbytes)
        return Version(value, self.nbytes, cost, self._on_gpu)

    def _tensor(self, number: Any, path: Path) -> Resident:
        array = view_of(number).array
        if array.shape or array.dtype != np.int64 or not 0 <= array.item() < len(self._tensors):
            raise InvalidArgumentError("the put names a tensor that it did not send")
        resident = self._tensors[int(array)]
        copy = self._copies_of[id(resident)]
        self._copies_of[id(resident)] += 1
        if copy and isinstance(resident, InVault):
            return InVault(resident.view, resident.tenancy, resident.offset, copy)
        return resident


def _equal(one: View, other: View) -> bool:
    if (one.dtype, one.device, one.array.shape) != (other.dtype, other.device, other.array.shape):
        return False
    pairs = zip(*(split(v.array.reshape(-1), 4 * MiB) for v in (one, other)), strict=True)
    for pair in pairs:
        views = [one.but(array, one.dtype) for array in pair]
        first, second = (v.array if v.device.is_cpu else moved(v, CPU).array for v in views)
        if bytes(raw_bytes(first)) != bytes(raw_bytes(second)):
            return False
    return True


def _weigh(value: Any) -> tuple[int, int]:
    """The number of nodes, and the bytes of all strings."""
    if isinstance(value, dict | list | tuple):
        weights = list(map(_weigh, value.values() if isinstance(value, dict) else value))
        weights += [(1 + len(key) // _PER_NODE, 0) for key in value if isinstance(key, str)]
        if isinstance(value, dict):
            weights.append((len(state_dicts.to_json(value)) // _METADATA_PER_NODE, 0))
        return 1 + sum(nodes for nodes, _ in weights), sum(size for _, size in weights)
    if isinstance(value, int):
        return 1 + value.bit_length() // 512, 0
    return 1, len(value) if isinstance(value, str | bytes) else 0

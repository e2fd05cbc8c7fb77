"""Checking where a peer says that its tensors are, and building the value on received bytes."""

from collections.abc import Callable, Container, Sequence
from ctypes import addressof, c_char
from typing import Any, NamedTuple

import numpy as np

from . import columns, places, strings
from .dtypes import DType
from .errors import Error, InvalidArgumentError
from .limits import SMALL, MiB, check_value_count
from .template import Path, Template
from .view import ALIGNMENT, View, count_elements

# Small tensors are copied out of their part, so that keeping one pins nothing. Past this many
# bytes the rest stay where they are, or a value made of small tensors would exist twice.
_COPY_OUT = 16 * MiB
_ITEM, _MAPPING = 64, 192  # About the bytes that one takes as a Python object.

_first_byte = c_char.from_buffer
_ndarray = np.ndarray
_new_tuple = tuple.__new__


class Leaf(NamedTuple):
    """A tensor, a long string or a run."""

    path: Path
    kind: str  # The field of Value that it came in.
    dtype: DType
    shape: tuple[int, ...]
    part: int
    start: int
    end: int
    data: bytes | None  # If it is in the head, and in no part.
    in_place: bool
    is_numeric: bool
    fills_part: bool
    gpu: bytes
    committed: str
    weak: bool

    @classmethod
    def local(cls, path: Path, view: View, gpu: bytes) -> "Leaf":
        """For a tensor that came in no frame."""
        place = 0, 0, view.array.nbytes, None, True
        kind = view.dtype.itemsize > 0, False, gpu, "", view.weak
        return cls(path, "tensor", view.dtype, view.array.shape, *place, *kind)


class Plan:
    """For each leaf, `geometry` has its part, offset, size and rank, and then its dimensions.

    `footprint` is for the value's Python objects. Columns make very many from a few bytes.
    """

    __slots__ = (
        *("_leaves", "_sizes", "_steps", "copied", "footprint"),
        *("inline_size", "nbytes", "placed", "root", "template"),
    )

    def __init__(self, template: Template, geometry: Sequence[int], sizes: Sequence[int]) -> None:
        self.template, self.root, self.placed = template, template.root, template.placed
        self._sizes = sizes
        self._leaves: list[Leaf] | None = None
        self._steps: list[tuple[Any, ...]] = []  # What `build` needs of each leaf.
        items, mappings = template.values, template.rows
        ends = [0] * (len(sizes) + 1)  # How much of each part the leaves so far take.
        at = copied = nbytes = 0
        path: Path = ()
        try:
            for index, (slot, path, kind, dtype, data, _, rows) in enumerate(template.leaves):  # noqa: B007
                if at + 4 > len(geometry):
                    raise InvalidArgumentError("the geometry has no place for it")
                part, start, size, rank = geometry[at : at + 4]
                shape = tuple(geometry[at + 4 : (at := at + 4 + rank)])
                count = count_elements(shape)
                if dtype.itemsize:
                    size = count * dtype.itemsize
                if data is None:
                    if part or start != ends[0]:
                        _check_place(part, start, size, sizes, ends)
                    ends[part] = start + size
                elif dtype.itemsize and len(data) != size:
                    raise InvalidArgumentError(
                        f"its shape needs {size} bytes, but {len(data)} came"
                    )
                else:
                    start, size = 0, len(data)
                if kind == "run":
                    items += count
                    mappings += rows * count
                element = dtype.numpy if kind == "tensor" and dtype.itemsize else None
                in_place = False
                if part and element is not None:
                    crowded = copied > _COPY_OUT and not start % ALIGNMENT
                    in_place = crowded or SMALL <= size == sizes[part - 1]
                nbytes += size
                if not in_place:
                    copied += size
                end = start + size
                self._steps.append((index, slot, shape, element, part, start, end, data, in_place))
            path = ()
            check_value_count(items + mappings)
            if at != len(geometry):
                raise InvalidArgumentError("the geometry does not fit the outline")
            if sizes and not all(ends[1:]):
                raise InvalidArgumentError("the frame has a part that no tensor is in")
        except Error as error:
            places.add(error, *path)
            places.name(error, self.root)
            raise
        self.inline_size, self.copied, self.nbytes = ends[0], copied, nbytes
        self.footprint = _ITEM * items + _MAPPING * mappings

    @property
    def leaves(self) -> list[Leaf]:
        if self._leaves is None:
            self._leaves = [self._leaf(*step) for step in self._steps]
        return self._leaves

    def _leaf(self, index: int, slot: int, shape: Any, element: Any, *place: Any) -> Leaf:
        _, path, kind, dtype, _, origin, _ = self.template.leaves[index]
        part, start, end = place[:3]
        numeric = element is not None
        fills = numeric and part > 0 and end - start == self._sizes[part - 1]
        return _new_tuple(Leaf, (path, kind, dtype, shape, *place, numeric, fills, *origin))

    def build(
        self,
        parts: Sequence[Any],
        present: Callable[[View, Leaf], Any] | None,
        targets: Container[int] = (),
    ) -> Any:
        """`parts` has the frame's inline bytes, then a block for each of its parts.

        Those in `targets` may not be host memory, and are never read here.
        """
        inline, template = parts[0], self.template
        if len(inline) < self.inline_size:
            raise InvalidArgumentError(
                f"{self.root}: it needs {self.inline_size} inline bytes, but {len(inline)} came"
            )
        values = template.slots[:]
        if template.plain_slots:
            plain = template.read_plain(inline, self.inline_size)
            for slot, value in zip(template.plain_slots, plain):  # noqa: B905
                values[slot] = value
        try:
            for index, slot, shape, dtype, part, start, end, source, in_place in self._steps:
                if in_place or part in targets:
                    array = _ndarray(shape, dtype, parts[part], start)
                else:
                    if source is None:
                        source = parts[part].data[start:end] if part else inline[start:end]
                    if dtype is None:
                        values[slot] = _read_objects(source, shape, *template.leaves[index][2:4])
                        continue
                    buffer = bytearray(end - start + ALIGNMENT)
                    offset = -addressof(_first_byte(buffer)) % ALIGNMENT
                    memoryview(buffer)[offset : offset + end - start] = source
                    array = _ndarray(shape, dtype, buffer, offset)
                if present is not None:
                    leaf = (self._leaves or self.leaves)[index]
                    array = present(View(array, leaf.dtype), leaf)
                values[slot] = array
        except Error as error:
            places.add(error, *self.leaves[index].path)
            places.name(error, self.root)
            raise
        return template.assemble(values)


def _check_place(part: int, start: int, size: int, sizes: Sequence[int], ends: list[int]) -> None:
    if part > len(sizes):
        raise InvalidArgumentError(f"it names part {part}, of {len(sizes)}")
    if part and start + size > sizes[part - 1]:
        raise InvalidArgumentError(
            f"it needs {size} bytes at offset {start}, but its part has {sizes[part - 1]}"
        )
    if part and not size:
        raise InvalidArgumentError("it is empty, and so belongs in no part")
    if start < ends[part]:
        raise InvalidArgumentError(f"at offset {start} it overlaps an earlier tensor")


def _read_objects(data: bytes | memoryview, shape: tuple[int, ...], kind: str, dtype: DType) -> Any:
    try:
        if kind == "run":
            return columns.read_run(data, count_elements(shape), dtype)
        if kind == "tensor":
            elements = strings.unpack(bytes(data), count_elements(shape), dtype)
            return np.fromiter(elements, "O", len(elements)).reshape(shape)
        return str(data, "utf-8") if kind == "long_text" else bytes(data)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"the text is not UTF-8: {error}") from None

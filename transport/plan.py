"""Checking a peer's description of a value, and building that value on received bytes."""

from collections.abc import Callable, Container, Sequence
from ctypes import addressof, c_char
from typing import Any, NamedTuple

import numpy as np

from ..protos import tensorwire_pb2 as pb
from . import dtypes, places, strings
from .dtypes import DType
from .errors import Error, InvalidArgumentError
from .limits import SMALL, MiB, Tally, check_tensor_count
from .view import ALIGNMENT, View, count_elements

# Small tensors are copied out of their part, so that keeping one pins nothing. Past this many
# bytes the rest stay where they are, or a value made of small tensors would exist twice.
_COPY_OUT = 16 * MiB
_SCALARS = frozenset(("text", "integer", "real", "boolean", "binary"))

_first_byte = c_char.from_buffer
_ndarray = np.ndarray

Path = tuple[str | int, ...]


class Leaf(NamedTuple):
    """A tensor, or a long string."""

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


class Plan(Tally):
    """Every node has a slot, and the items of a container have adjacent ones."""

    def __init__(self, frame: pb.Frame, root: str, sizes: Sequence[int]) -> None:
        self.depth = self.values = self.copied = self.nbytes = 0
        self.root = root
        self.placed = False  # Some tensor was on a GPU, or placed by name.
        self.leaves: list[Leaf] = []
        self._steps: list[tuple[Any, ...]] = []  # What `build` needs of each leaf.
        self._template: list[Any] = [None]
        self._containers: list[tuple[int, Any, int, int]] = []  # Each after those in it.
        self._sizes = sizes
        self._ends = [0] * (len(sizes) + 1)  # How much of each part the tensors so far take.
        try:
            if root == "inputs":
                self._container(frame.request.inputs, "mapping", 0, ())
            else:
                self._node(frame.response.outputs if root == "result" else frame.item.value, 0, ())
            if not all(self._ends[1:]):
                raise InvalidArgumentError("the frame has a part that no tensor is in")
        except Error as error:
            places.name(error, root)
            raise

    def _node(self, node: pb.Value, slot: int, path: Path) -> None:
        kind = node.WhichOneof("kind")
        if kind is None:
            return
        content = getattr(node, kind)
        if kind in _SCALARS:
            self._template[slot] = content
        elif kind in ("mapping", "list", "tuple"):
            self._container(content.items, kind, slot, path)
        elif kind == "big_integer":
            self._template[slot] = int.from_bytes(content, "little", signed=True)
        else:
            self._leaf(content, kind, slot, path)

    def _container(self, nodes: Any, kind: str, slot: int, path: Path) -> None:
        count, first = len(nodes), len(self._template)
        self.enter(count)
        self._template += [None] * count
        keys: dict[str | int, None] = {}
        for index, node in enumerate(nodes[:]):
            key = node.name or read_key(node) if kind == "mapping" else index
            try:
                if kind == "mapping":
                    if key in keys:
                        raise InvalidArgumentError("the key is repeated")
                    keys[key] = None
                self._node(node, first + index, (*path, key))
            except Error as error:
                places.add(error, key)
                raise
        self.depth -= 1
        self._containers.append((slot, keys if kind == "mapping" else kind, first, first + count))

    def _leaf(self, tensor: pb.Tensor, kind: str, slot: int, path: Path) -> None:
        check_tensor_count(len(self.leaves) + 1)
        dtype = dtypes.BY_WIRE.get(tensor.dtype) if kind == "tensor" else dtypes.UINT8
        if dtype is None:
            raise dtypes.cannot_convert(f"wire type {tensor.dtype}", "a tensorwire dtype")
        shape = tuple(tensor.shape[:])
        size = count_elements(shape) * dtype.itemsize
        part, start, data = tensor.part, tensor.offset, None
        if part or tensor.HasField("part"):
            size = size if dtype.itemsize else tensor.size
            self._check_place(part, start, size)
        else:
            start, data = 0, tensor.data
            size = size if dtype.itemsize else len(data)
            if len(data) != size:
                raise InvalidArgumentError(f"its shape needs {size} bytes, but {len(data)} came")
        whole = part > 0 and size == self._sizes[part - 1]
        origin = tensor.gpu, tensor.committed, tensor.weak_type
        if any(origin):
            self.placed = True
        numeric = kind == "tensor" and dtype.itemsize > 0
        stays = (whole and size >= SMALL) or (
            part > 0 and not start % ALIGNMENT and self.copied > _COPY_OUT
        )
        in_place = numeric and stays
        self.nbytes += size
        if not in_place:
            self.copied += size
        end, fills = start + size, numeric and whole
        leaf = Leaf(
            path, kind, dtype, shape, part, start, end, data, in_place, numeric, fills, *origin
        )
        self.leaves.append(leaf)
        element = dtype.numpy if numeric else None
        self._steps.append((leaf, slot, shape, element, part, start, end, in_place))

    def _check_place(self, part: int, start: int, size: int) -> None:
        if part > len(self._sizes):
            raise InvalidArgumentError(f"it names part {part}, of {len(self._sizes)}")
        if part and start + size > self._sizes[part - 1]:
            raise InvalidArgumentError(
                f"it needs {size} bytes at offset {start}, but its part has {self._sizes[part - 1]}"
            )
        if part and not size:
            raise InvalidArgumentError("it is empty, and so belongs in no part")
        if start < self._ends[part]:
            raise InvalidArgumentError(f"at offset {start} it overlaps an earlier tensor")
        self._ends[part] = start + size

    def build(
        self,
        parts: Sequence[Any],
        present: Callable[[View, Leaf], Any] | None,
        targets: Container[int] = (),
    ) -> Any:
        """`parts` has the frame's inline bytes, then a block for each of its parts.

        Those in `targets` may not be host memory, and are never read here.
        """
        if len(parts[0]) < self._ends[0]:
            raise InvalidArgumentError(
                f"{self.root}: it needs {self._ends[0]} inline bytes, but {len(parts[0])} came"
            )
        values = self._template[:]
        try:
            for leaf, slot, shape, dtype, part, start, end, in_place in self._steps:
                if in_place or part in targets:
                    array = _ndarray(shape, dtype, parts[part], start)
                else:
                    source = leaf.data
                    if source is None:
                        source = parts[part].data[start:end] if part else parts[0][start:end]
                    if dtype is None:
                        values[slot] = _read_strings(source, leaf)
                        continue
                    buffer = bytearray(end - start + ALIGNMENT)
                    offset = -addressof(_first_byte(buffer)) % ALIGNMENT
                    memoryview(buffer)[offset : offset + end - start] = source
                    array = _ndarray(shape, dtype, buffer, offset)
                values[slot] = array if present is None else present(View(array, leaf.dtype), leaf)
        except Error as error:
            places.add(error, *leaf.path)
            places.name(error, self.root)
            raise
        for slot, keys, first, last in self._containers:
            if type(keys) is dict:
                values[slot] = dict(zip(keys, values[first:last]))  # noqa: B905
            else:
                values[slot] = values[first:last] if keys == "list" else tuple(values[first:last])
        return values[0]


def _read_strings(data: bytes | memoryview, leaf: Leaf) -> Any:
    kind, dtype, shape = leaf.kind, leaf.dtype, leaf.shape
    try:
        if kind == "tensor":
            return strings.unpack(bytes(data), count_elements(shape), dtype).reshape(shape)
        return str(data, "utf-8") if kind == "long_text" else bytes(data)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"the text is not UTF-8: {error}") from None


def read_key(node: pb.Value) -> str | int:
    kind = node.WhichOneof("key")
    if kind is None:
        raise InvalidArgumentError("an item of the mapping has no key")
    return node.name if kind == "name" else node.index

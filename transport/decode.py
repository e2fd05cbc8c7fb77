"""Turning a header and parts back into a value. Nothing in them is trusted."""

from collections.abc import Sequence
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from ..protos import tensorwire_pb2 as pb
from . import dtypes, places, strings
from .dtypes import Array, DType
from .errors import Error, InvalidArgumentError
from .form import Form
from .limits import SMALL, MiB, Tally
from .view import ALIGNMENT, View, count_elements

# Small tensors are copied out of their part, so that keeping one pins nothing. Past this many
# bytes the rest stay where they are, or a value made of small tensors would exist twice.
_COPY_OUT = 16 * MiB

_first_byte = c_char.from_buffer


class Decoder(Tally):
    __slots__ = ("_copy_out", "_ends", "_form", "_parts", "nbytes")

    def __init__(self, parts: Sequence[Array], form: Form) -> None:
        self.depth = self.values = self.tensors = self.nbytes = 0
        self._parts = parts
        self._form = form
        self._copy_out = _COPY_OUT
        self._ends = [0] * len(parts)  # How much of each part earlier tensors have taken.

    def read(self, node: pb.Value, root: str) -> Any:
        try:
            return self._value(node, None)
        except Error as error:
            places.name(error, root)
            raise

    def read_items(self, nodes: Any, root: str) -> dict[Any, Any]:
        try:
            return self._items(nodes)
        except Error as error:
            places.name(error, root)
            raise

    def _value(self, node: pb.Value, key: object) -> Any:
        kind = node.WhichOneof("kind")
        if kind == "tensor":
            return self._tensor(node.tensor, key)
        if kind is None:
            return None
        content = getattr(node, kind)
        if kind in ("text", "integer", "real", "boolean", "binary"):
            return content
        if kind == "mapping":
            return self._items(content.items)
        if kind == "list":
            return self._list(content.items)
        if kind == "tuple":
            return tuple(self._list(content.items))
        if kind == "big_integer":
            return int.from_bytes(content, "little", signed=True)
        self.count_tensor()
        data = self._data(content, count_elements(content.shape[:]))
        try:
            return str(data, "utf-8") if kind == "long_text" else bytes(data)
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(f"the text is not UTF-8: {error}") from None

    def _items(self, nodes: Any) -> dict[Any, Any]:
        self.enter(len(nodes))
        items = {}
        for node in nodes[:]:
            key = node.name or read_key(node)
            try:
                if key in items:
                    raise InvalidArgumentError("the key is repeated")
                items[key] = self._value(node, key)
            except Error as error:
                places.add(error, key)
                raise
        self.depth -= 1
        return items

    def _list(self, nodes: Any) -> list[Any]:
        self.enter(len(nodes))
        values: list[Any] = []
        try:
            for node in nodes[:]:
                values.append(self._value(node, None))
        except Error as error:
            places.add(error, len(values))
            raise
        self.depth -= 1
        return values

    def _tensor(self, tensor: pb.Tensor, key: object) -> Any:
        self.count_tensor()
        dtype = read_dtype(tensor)
        shape = tensor.shape[:]
        count = count_elements(shape)
        if not dtype.itemsize:
            return self._strings(tensor, dtype, count).reshape(shape)
        size = count * dtype.itemsize
        data = self._data(tensor, size)
        if type(data) is bytes or (size < SMALL and self._copy_out > 0):
            self._copy_out -= size
            buffer = bytearray(size + ALIGNMENT)
            offset = -addressof(_first_byte(buffer)) % ALIGNMENT
            memoryview(buffer)[offset : offset + size] = data
            array: Array = np.ndarray(shape, dtype.numpy, buffer, offset)
        else:
            array = np.ndarray(shape, dtype.numpy, data.obj, tensor.offset)  # type: ignore[union-attr]
        return array if self._form.is_plain else self._form.present(View(array, dtype), key)

    def _strings(self, tensor: pb.Tensor, dtype: DType, count: int) -> Array:
        data = self._data(tensor, tensor.size if tensor.part else len(tensor.data))
        try:
            return strings.unpack(bytes(data), count, dtype)
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(f"the text is not UTF-8: {error}") from None

    def _data(self, tensor: pb.Tensor, size: int) -> bytes | memoryview:
        self.nbytes += size
        number = tensor.part
        if not number:
            data = tensor.data
            if len(data) != size:
                raise InvalidArgumentError(f"its shape needs {size} bytes, but {len(data)} came")
            return data
        if number > len(self._parts):
            raise InvalidArgumentError(f"it names part {number} of {len(self._parts)}")
        part, start = self._parts[number - 1], tensor.offset
        end = start + size
        if end > len(part):
            raise InvalidArgumentError(
                f"it needs {size} bytes at offset {start}, but its part has {len(part)}"
            )
        if start % ALIGNMENT or start < self._ends[number - 1]:
            raise InvalidArgumentError(f"offset {start} is not aligned, or overlaps another tensor")
        self._ends[number - 1] = end
        return memoryview(part)[start:end]  # type: ignore[arg-type]


def read_key(node: pb.Value) -> str | int:
    kind = node.WhichOneof("key")
    if kind is None:
        raise InvalidArgumentError("an item of the mapping has no key")
    return node.name if kind == "name" else node.index


def read_dtype(tensor: pb.Tensor) -> DType:
    dtype = dtypes.BY_WIRE.get(tensor.dtype)
    if dtype is None:
        raise dtypes.cannot_convert(f"wire type {tensor.dtype}", "a tensorwire dtype")
    return dtype

"""The head of a frame, and where each array goes, worked out from the tokens of a value."""

import math
import struct
from collections.abc import Callable, Iterable
from typing import Any

from ..protos import tensorwire_pb2 as pb
from . import dtypes, places
from .dtypes import DType
from .errors import Error, InvalidArgumentError, ResourceExhaustedError
from .limits import MAX_HEADER, MAX_OPTIONS, SMALL, KiB, check_tensor_count, format_size
from .view import ALIGNMENT

# What a value is in its frame: ("inputs", method, kind, on_host), ("result", last) or ("item",).
Root = tuple[Any, ...]

LONG_TEXT, LONG_BINARY = "long_text", "long_binary"
PLACED = object()  # Comes before a tensor, with (gpu, committed, weak_type).

_INLINE = 24 * KiB  # Inline bytes are copied more often than those in a part, but need no block.
_PACK = 512 * KiB
_CONTAINERS = {dict: "mapping", list: "list", tuple: "tuple"}
_SCALARS = {bool: "boolean", str: "text", bytes: "binary"}


class Layout:
    """Arrays are named by their place in the order of the tokens.

    With `data`, which gives an array's bytes, every tensor is written into the head itself.
    """

    def __init__(self, tokens: Iterable[Any], data: Callable[[int], bytes] | None = None) -> None:
        self.inline: list[int] = []
        self.parts: list[list[Any]] = []  # Each is [size, [(offset, array), ...]].
        self.nbytes = 0
        self._next = iter(tokens).__next__
        self._data = data
        self._arrays = self._inline_size = self._pack = 0
        frame = pb.Frame()
        root = self._next()
        self.more = root in (("item",), ("result", False))
        try:
            self._root(frame, *root)
        except Error as error:
            places.name(error, root[0])
            raise
        for size, _ in self.parts:
            frame.parts.add().size = size
        self.head = frame.SerializeToString()
        self._check_header(len(self.head) + 16 * len(self.parts))
        del self._next

    def _check_header(self, size: int) -> None:
        if size > MAX_HEADER - 2 * MAX_OPTIONS:  # The rest is for the tail, and for `inline`.
            advice = "put bulk data in tensors" if self._data is None else "use Invoke, not Call"
            raise ResourceExhaustedError(
                f"the header is over the limit of {format_size(MAX_HEADER)}: {advice}"
            )

    def _root(self, frame: pb.Frame, name: str, *fields: Any) -> None:
        if name == "inputs":
            request = frame.request
            _set_text(request, "method", fields[0])
            request.kind, request.on_host = fields[1:]
            self._items(request.inputs, self._next(), self._next())
            return
        if name == "result":
            frame.response.last = fields[0]
        node = frame.response.outputs if name == "result" else frame.item.value
        node.SetInParent()
        self._value(node)

    def _value(self, node: pb.Value) -> None:
        kind, content = self._next(), self._next()
        if kind is PLACED:
            node.tensor.gpu, node.tensor.committed, node.tensor.weak_type = content
            kind, content = self._next(), self._next()
        if type(kind) is DType:
            if kind.itemsize:
                self._tensor(node.tensor, kind, content, math.prod(content) * kind.itemsize)
            else:
                self._tensor(node.tensor, kind, self._next(), content)
                node.tensor.size = content
        elif kind in _SCALARS:
            _set_text(node, _SCALARS[kind], content)
        elif kind is float:
            (node.real,) = struct.unpack("d", content)
        elif kind is int and -(1 << 63) <= content < 1 << 63:
            node.integer = content
        elif kind is int:
            size = content.bit_length() // 8 + 1
            node.big_integer = content.to_bytes(size, "little", signed=True)
        elif kind in _CONTAINERS:
            values = getattr(node, _CONTAINERS[kind])
            values.SetInParent()
            self._items(values.items, kind, content)
        elif kind is not None:
            self._tensor(getattr(node, kind), dtypes.UINT8, (content,), content)

    def _items(self, nodes: Any, kind: type, count: int) -> None:
        for key in range(count):
            node = nodes.add()
            try:
                if kind is dict:
                    key = self._next()
                    write_key(node, key)
                self._value(node)
            except Error as error:
                places.add(error, key)
                raise

    def _tensor(self, tensor: pb.Tensor, dtype: DType, shape: tuple[int, ...], size: int) -> None:
        index, parts = self._arrays, self.parts
        self._arrays += 1
        check_tensor_count(self._arrays)
        self.nbytes += size
        tensor.dtype = dtype.wire
        tensor.shape.extend(shape)
        if self._data is not None:
            self._check_header(self.nbytes)
            tensor.data = self._data(index)
        elif size and tensor.gpu:
            parts.append([size, [(0, index)]])
            tensor.part = len(parts)
        elif self._inline_size + size <= _INLINE:
            tensor.part, tensor.offset = 0, self._inline_size
            self._inline_size += size
            self.inline.append(index)
        elif size < SMALL and self._pack and (pack := parts[self._pack - 1])[0] < _PACK:
            tensor.part = self._pack
            tensor.offset = offset = pack[0] + -pack[0] % ALIGNMENT
            pack[0] = offset + size
            pack[1].append((offset, index))
        else:
            parts.append([size, [(0, index)]])
            tensor.part = len(parts)
            if size < SMALL:
                self._pack = len(parts)


def write_key(node: pb.Value, key: str | int) -> None:
    if isinstance(key, str):
        _set_text(node, "name", key)
    elif -(1 << 63) <= key < 1 << 63:
        node.index = key
    else:
        raise InvalidArgumentError("an int key must fit in 64 bits")


def _set_text(message: object, field: str, content: object) -> None:
    try:
        setattr(message, field, content)
    except ValueError as error:
        raise InvalidArgumentError(f"the text is not valid Unicode: {error}") from None

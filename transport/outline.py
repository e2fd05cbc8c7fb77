"""Writing the outline of a value: its names, nesting and types, but no shape or plain value."""

import struct
from collections.abc import Iterable
from typing import Any

from ..protos import tensorwire_pb2 as pb
from . import places
from .dtypes import DType
from .errors import Error, InvalidArgumentError
from .limits import MAX_HEADER, check_header, check_tensor_count

# What a value is in its frame: ("inputs", method, kind, on_host), ("result", last) or ("item",).
Root = tuple[Any, ...]

# For each kind of plain value, its code in `struct`. That of a string is for its length.
PLAIN = {"boolean": "?", "integer": "q", "real": "d", "text": "H", "binary": "H"}
CONTAINERS = frozenset(("list", "tuple", "mapping", "rows", "pairs", "mixed", "lists", "tuples"))
KEYED = frozenset(("mapping", "rows"))
PLACED = "placed"  # Comes before a tensor, with (gpu, committed, weak_type).
STATE_DICT = "state_dict"  # Comes before a mapping, with its metadata.

_BLANKS = {"boolean": False, "integer": 0, "real": 0.0, "text": "", "binary": b""}


class Outline:
    """Made from tokens: the root, then for each value the field of Value that it goes in.

    After a container come its length and its items, each after its key if it has one. After a
    big integer comes its value, and after any other kind of array its dtype. For a "tensor" the
    dtype is all that there is.
    """

    layout: Any = None  # The last that was made for it.

    def __init__(self, tokens: Iterable[Any]) -> None:
        self.on_gpu: list[bool] = []  # For each array.
        self._codes = ["<"]
        self._key_room = MAX_HEADER
        self._next = iter(tokens).__next__
        frame = pb.Frame()
        root = self._next()
        self.more = root in (("item",), ("result", False))
        try:
            self._root(frame, *root)
        except Error as error:
            places.name(error, root[0])
            raise
        self.data = frame.SerializeToString()
        self.pack_plain = struct.Struct("".join(self._codes)).pack
        del self._next, self._codes

    def _root(self, frame: pb.Frame, name: str, *fields: Any) -> None:
        if name == "inputs":
            request = frame.request
            _set_text(request, "method", fields[0])
            request.kind, request.on_host = fields[1:]
            self._items(request.inputs, self._next())
            return
        if name == "result":
            frame.response.last = fields[0]
        node = frame.response.outputs if name == "result" else frame.item.value
        node.SetInParent()
        self._value(node)

    def _value(self, node: pb.Value) -> None:
        kind = self._next()
        if type(kind) is DType:
            self._array(node.tensor, kind)
        elif kind in PLAIN:
            setattr(node, kind, _BLANKS[kind])
            self._codes.append(PLAIN[kind])
        elif kind in CONTAINERS:
            values = getattr(node, kind)
            values.SetInParent()
            self._items(values.items, kind)
        elif kind == PLACED:
            tensor = node.tensor
            tensor.gpu, tensor.committed, tensor.weak_type = self._next()
            self._array(tensor, self._next(), bool(tensor.gpu))
        elif kind == STATE_DICT:
            node.mapping.torch_metadata = self._next()
            self._value(node)
        elif kind == "big_integer":
            number = self._next()
            node.big_integer = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
        elif kind is not None:
            self._array(getattr(node, kind), self._next())

    def _items(self, nodes: Any, kind: str) -> None:
        add, keyed = nodes.add, kind in KEYED
        for key in range(self._next()):
            node = add()
            try:
                if keyed:
                    key = self._next()
                    self._count(key)
                    write_key(node, key)
                self._value(node)
            except Error as error:
                places.add(error, key)
                raise

    def _count(self, key: str | int) -> None:
        """Before it is copied: a small value can have one long key in very many mappings."""
        if type(key) is str:
            self._key_room -= len(key)
            if self._key_room < 0:
                check_header(MAX_HEADER)

    def _array(self, tensor: pb.Tensor, dtype: DType, on_gpu: bool = False) -> None:
        tensor.dtype = dtype.wire
        self.on_gpu.append(on_gpu)
        check_tensor_count(len(self.on_gpu))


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

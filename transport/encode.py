"""Turning a value into a header and parts."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..protos import tensorwire_pb2 as pb
from . import dtypes, frameworks, places, strings
from .dtypes import Array, DType
from .errors import Error, InvalidArgumentError, ResourceExhaustedError
from .limits import MAX_HEADER, SMALL, KiB, Tally, format_size
from .message import Message, Part, native
from .tensor import Tensor, view_of
from .view import ALIGNMENT, View

# Bytes in the header are copied more often than those in a part, but need no block.
_INLINE = 24 * KiB
_SHORT_STRING = 256
_PACK = 512 * KiB
# Room in the header for what a link adds.
_LINK_ROOM, _ROOM_PER_PART = 64 * KiB, 64

_Writer = Callable[["Encoder", pb.Value, Any], None]


class Encoder(Tally):
    """Writes values into the nodes of one frame. Tensors in parts are read only when sent."""

    __slots__ = ("_inline", "_nbytes", "_pack", "_parts")

    def __init__(self, inline: int = _INLINE) -> None:
        self.depth = self.values = self.tensors = self._nbytes = 0
        self._inline = inline
        self._parts: list[Part] = []
        self._pack = 0  # The number of the part that small tensors are added to.

    def write(self, node: pb.Value, value: Any, root: str) -> None:
        try:
            node.SetInParent()
            self._value(node, value)
        except Error as error:
            places.name(error, root)
            raise

    def write_items(self, nodes: Any, mapping: Mapping[Any, Any], root: str) -> None:
        try:
            self._items(nodes, mapping)
        except Error as error:
            places.name(error, root)
            raise

    def finish(self, frame: pb.Frame | pb.Response) -> Message:
        header = frame.SerializeToString()
        if len(header) + _ROOM_PER_PART * len(self._parts) > MAX_HEADER - _LINK_ROOM:
            raise ResourceExhaustedError(
                f"the header takes {format_size(len(header))}, and the limit is "
                f"{format_size(MAX_HEADER)}: put bulk data in tensors"
            )
        return Message(header, self._parts, self._nbytes)

    def _value(self, node: pb.Value, value: Any) -> None:
        try:
            (_WRITERS.get(type(value)) or _find_writer(value))(self, node, value)
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"the text is not valid Unicode: {error}") from None

    def _items(self, nodes: Any, mapping: Mapping[Any, Any]) -> None:
        self.enter(len(mapping))
        for key, value in mapping.items():
            node = nodes.add()
            write_key(node, key)
            try:
                self._value(node, value)
            except Error as error:
                places.add(error, key)
                raise
        self.depth -= 1

    def _mapping(self, node: pb.Value, mapping: Mapping[Any, Any]) -> None:
        values = node.mapping
        values.SetInParent()
        self._items(values.items, mapping)

    def _sequence(self, node: pb.Value, sequence: list[Any] | tuple[Any, ...]) -> None:
        self.enter(len(sequence))
        values = node.list if isinstance(sequence, list) else node.tuple
        values.SetInParent()
        add = values.items.add
        for index, value in enumerate(sequence):
            try:
                self._value(add(), value)
            except Error as error:
                places.add(error, index)
                raise
        self.depth -= 1

    def _integer(self, node: pb.Value, value: int) -> None:
        if -(1 << 63) <= value < 1 << 63:
            node.integer = value
        else:
            node.big_integer = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)

    def _text(self, node: pb.Value, value: str) -> None:
        data = value.encode()
        if self._is_short(data):
            node.text = data  # type: ignore[assignment]
        else:
            self._dense(node.long_text, np.frombuffer(data, np.uint8), dtypes.UINT8)

    def _binary(self, node: pb.Value, value: bytes) -> None:
        if self._is_short(value):
            node.binary = bytes(value)
        else:
            self._dense(node.long_binary, np.frombuffer(value, np.uint8), dtypes.UINT8)

    def _is_short(self, data: bytes) -> bool:
        if len(data) <= self._inline:
            self._inline -= len(data)
            return True
        return len(data) <= _SHORT_STRING

    def _ndarray(self, node: pb.Value, array: Array) -> None:
        if array.dtype.kind in strings.KINDS:
            self._view(node, view_of(array))
        else:
            self._dense(node.tensor, array, dtypes.numeric(array.dtype))

    def _view(self, node: pb.Value, view: View) -> None:
        tensor = node.tensor
        if not view.device.is_cpu:
            raise dtypes.cannot_convert(f"a tensor on {view.device}", "a host tensor")
        if view.dtype.itemsize:
            self._dense(tensor, view.array, view.dtype)
        else:
            data = np.frombuffer(strings.pack(view.array, view.dtype), np.uint8)
            self._dense(tensor, data, view.dtype)
            tensor.shape[:] = view.array.shape
            tensor.size = len(data)

    def _dense(self, tensor: pb.Tensor, array: Array, dtype: DType) -> None:
        self.count_tensor()
        tensor.dtype = dtype.wire
        tensor.shape.extend(array.shape)
        size = array.nbytes
        self._nbytes += size
        parts = self._parts
        if size <= self._inline:
            self._inline -= size
            tensor.data = (array if array.dtype.isnative else array.astype(native(array))).tobytes()
        elif size < SMALL and self._pack and (pack := parts[self._pack - 1]).size < _PACK:
            tensor.part = self._pack
            tensor.offset = offset = pack.size + -pack.size % ALIGNMENT
            pack.pieces.append((offset, array))
            pack.size = offset + size
        else:
            parts.append(Part(array))
            tensor.part = len(parts)
            if size < SMALL:
                self._pack = len(parts)


def write_key(node: pb.Value, key: object) -> None:
    try:
        if isinstance(key, str):
            node.name = key
            return
        if isinstance(key, int) and not isinstance(key, bool):
            node.index = key
            return
    except ValueError:  # Not valid Unicode, or too many bits.
        pass
    raise InvalidArgumentError(
        f"a key must be text or a 64-bit int, not the {type(key).__name__} {places.quote(key)}"
    )


# In the order that subclasses are matched in: bool before int.
_BASIC: dict[type, _Writer] = {
    type(None): lambda encoder, node, value: None,
    bool: lambda encoder, node, value: setattr(node, "boolean", value),
    int: Encoder._integer,
    float: lambda encoder, node, value: setattr(node, "real", value),
    str: Encoder._text,
    bytes: Encoder._binary,
    list: Encoder._sequence,
    tuple: Encoder._sequence,
    Mapping: Encoder._mapping,
    Tensor: lambda encoder, node, value: encoder._view(node, view_of(value)),
}
_WRITERS = _BASIC | {dict: Encoder._mapping, np.ndarray: Encoder._ndarray}


def _find_writer(value: object) -> _Writer:
    writer = next((writer for kind, writer in _BASIC.items() if isinstance(value, kind)), None)
    # numpy.float64 is a float, but it keeps its dtype as every other NumPy number does.
    if writer is None or isinstance(value, np.number):
        viewer = frameworks.viewer(value)
        if viewer is None:
            raise InvalidArgumentError(
                f"cannot send a {type(value).__name__}: a value is a tensor, None, bool, int, "
                "float, str, bytes, or a list, tuple or mapping of values"
            )

        def writer(encoder: Encoder, node: pb.Value, tensor: Any) -> None:
            encoder._view(node, viewer(tensor))

    if len(_WRITERS) < 1000:  # A program may make new types without end.
        _WRITERS[type(value)] = writer
    return writer

"""Tensors and parameters of the Open Inference Protocol, to and from ours, for both ends."""

import struct
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..protos import inference_pb2 as oip
from . import dtypes, places, strings
from .deadline import Deadline
from .dtypes import Array, DType
from .errors import Error, InvalidArgumentError, UnsupportedError
from .head import Head, read_head
from .inference_wire import Buffer, check_size, field
from .limits import check_tensor_count
from .links.grpc import GrpcLink
from .message import Message
from .plan import Leaf
from .view import count_elements

BY_DATATYPE = {row.triton: row for row in dtypes.TABLE if row.triton and row is not dtypes.TEXT}

# For each datatype that has typed contents, their field. It may be wider than the datatype.
_TYPED = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_LENGTH = struct.Struct("<I")


def cannot_carry(what: str, advice: str = "use tensorwire on both sides") -> UnsupportedError:
    return UnsupportedError(f"the Open Inference Protocol cannot carry {what}: {advice}")


def datatype(dtype: DType) -> str:
    if dtype.triton is None:
        raise cannot_carry(dtype.name)
    return dtype.triton


def read_parameters(parameters: Mapping[str, oip.Parameter]) -> dict[str, Any]:
    """Those with no value are None."""
    values = {}
    for name in sorted(parameters):  # A map has no order of its own.
        choice = parameters[name].WhichOneof("choice")
        values[name] = choice and getattr(parameters[name], choice)
    return values


def read_tensors(
    tensors: Sequence[oip.InferTensor], raw: Sequence[Buffer], root: str, text: Container[str] = ()
) -> dict[str, Any]:
    """Arrays by name, which may be views of `raw`. BYTES named in `text` are decoded."""
    check_tensor_count(len(tensors))
    if raw and len(raw) != len(tensors):
        raise InvalidArgumentError(f"{root}: {len(tensors)} tensors, but {len(raw)} raw contents")
    arrays: dict[str, Any] = {}
    for index, tensor in enumerate(tensors):
        name = tensor.name
        try:
            if name in arrays:
                raise InvalidArgumentError("the name is repeated")
            arrays[name] = _read_tensor(tensor, raw[index] if raw else None, name in text)
        except Error as error:
            places.add(error, name)
            places.name(error, root)
            raise
    return arrays


def _read_tensor(tensor: oip.InferTensor, raw: Buffer | None, text: bool) -> Array:
    dtype = BY_DATATYPE.get(tensor.datatype)
    if dtype is None:
        raise InvalidArgumentError(f"there is no datatype {places.quote(tensor.datatype)}")
    shape = tensor.shape[:]
    count = count_elements(shape)
    if raw is None:
        elements = _typed_elements(tensor, count)
    elif tensor.HasField("contents") and tensor.contents.ListFields():
        raise InvalidArgumentError("it has both raw and typed contents")
    elif not dtype.itemsize:
        elements = _split_strings(raw, count)
    elif len(raw) == count * dtype.itemsize:
        return np.ndarray(shape, dtype.numpy, raw)
    else:
        needed = count * dtype.itemsize
        raise InvalidArgumentError(f"its shape needs {needed} bytes, but {len(raw)} came")
    try:
        decoded = map(bytes.decode, elements) if text and not dtype.itemsize else elements
        return np.fromiter(decoded, dtype.numpy, count).reshape(shape)
    except (OverflowError, UnicodeDecodeError) as error:
        target = dtype.name if dtype.itemsize else "text"
        raise InvalidArgumentError(f"an element is not valid {target}: {error}") from None


def _typed_elements(tensor: oip.InferTensor, count: int) -> Sequence[Any]:
    name = _TYPED.get(tensor.datatype)
    given = {descriptor.name: values for descriptor, values in tensor.contents.ListFields()}
    elements: Sequence[Any] = given.pop(name or "", ())
    if given or (count and name is None):
        raise InvalidArgumentError(f"{tensor.datatype} must come in {name or 'raw contents'}")
    if len(elements) != count:
        raise InvalidArgumentError(f"its shape needs {count} elements, but {len(elements)} came")
    return elements


def _split_strings(raw: Buffer, count: int) -> list[bytes]:
    elements: list[bytes] = []
    end = 0
    while len(elements) < count and end + _LENGTH.size <= len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        elements.append(bytes(raw[start:end]))
    if len(elements) != count or end != len(raw):
        raise InvalidArgumentError(f"its {len(raw)} bytes are not {count} strings with lengths")
    return elements


def leaves(message: Message) -> Iterator[tuple[Leaf, list[Buffer]]]:
    """Each tensor and long string of a message that has not been staged, with its bytes."""
    check_size(message.nbytes)
    head = read_head(message.head)
    packs: dict[int, memoryview] = {0: memoryview(message.inline)}
    for leaf in head.plan.leaves:
        if leaf.part not in packs:
            part = message.parts[leaf.part - 1]
            if leaf.end - leaf.start == part.size:
                yield leaf, list(part.chunks())
                continue
            packs[leaf.part] = memoryview(b"".join(part.chunks()))
        yield leaf, [packs[leaf.part][leaf.start : leaf.end]]


def write_tensor(
    tensors: Any, number: int, leaf: Leaf, data: list[Buffer], root: str
) -> list[Buffer]:
    """Add a tensor to `tensors`. Returns its raw contents, as the field with this number."""
    try:
        tensors.add(name=leaf.path[0], datatype=datatype(leaf.dtype), shape=leaf.shape)
    except Error as error:
        places.add(error, *leaf.path)
        places.name(error, root)
        raise
    if not leaf.is_numeric:
        elements = strings.unpack(b"".join(data), count_elements(leaf.shape), dtypes.BYTES)
        data = [b"".join([_LENGTH.pack(len(element)) + element for element in elements])]
    return field(number, data)


class TranslatingLink(GrpcLink):
    """Receives a value that was decoded here as if it had come in frames.

    So it gets the limits, the budget, the alignment and the placement of every other value.
    """

    def load(self, message: Message) -> Head:
        head = read_head(message.head)
        self._inline, self._owed = message.inline, head.nbytes
        if message.parts:
            self._loaded = (chunk for part in message.parts for chunk in part.chunks())
        return head

    def _next_chunk(self, deadline: Deadline) -> memoryview:
        return next(self._loaded)

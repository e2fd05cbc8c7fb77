"""Tensors of bytes and text: a uint64 length for each element, then all the elements."""

import itertools

import numpy as np

from . import dtypes
from .dtypes import Array, DType
from .errors import InvalidArgumentError

KINDS = "OSTU"  # NumPy's objects, fixed bytes, StringDType and fixed text.


def dtype_of(array: Array) -> DType:
    if array.dtype.kind in "SU":
        return dtypes.BYTES if array.dtype.kind == "S" else dtypes.TEXT
    kinds = set(map(type, array.flat))
    if array.dtype.kind == "O" and all(issubclass(kind, bytes) for kind in kinds):
        return dtypes.BYTES
    if all(issubclass(kind, str) for kind in kinds):
        return dtypes.TEXT
    names = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise dtypes.cannot_convert(f"an array of {names} objects", "a tensor of all bytes or all str")


def to_utf8(texts: list[str]) -> list[bytes]:
    try:
        return list(map(str.encode, texts))
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"the text is not valid Unicode: {error}") from None


def pack(array: Array, dtype: DType) -> bytes:
    elements = array.reshape(-1).tolist()
    if dtype is dtypes.TEXT:
        elements = to_utf8(elements)
    lengths = np.fromiter(map(len, elements), np.uint64, len(elements))
    return b"".join([lengths.data, *elements])


def unpack(data: bytes, count: int, dtype: DType) -> Array:
    """A flat object array. `data` must be private: its lengths are read before its elements."""
    start = 8 * count
    if start > len(data):
        raise InvalidArgumentError(f"{len(data)} bytes are too few for {count} strings")
    edges = list(
        itertools.accumulate(np.frombuffer(data, np.uint64, count).tolist(), initial=start)
    )
    if edges[-1] != len(data):
        raise InvalidArgumentError(f"the strings need {edges[-1]} bytes, but {len(data)} came")
    elements = [data[begin:end] for begin, end in itertools.pairwise(edges)]
    return np.fromiter(
        map(bytes.decode, elements) if dtype is dtypes.TEXT else elements, "O", count
    )

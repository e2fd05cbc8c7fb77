"""Tensors of bytes and text: a uint64 length for each element, then all the elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import dtypes
from .dtypes import Array, DType
from .errors import InvalidArgumentError

KINDS = "OSTU"  # NumPy's objects, fixed bytes, StringDType and fixed text.
_MANY, _SHORT = 500, 64


def dtype_of(array: Array) -> DType:
    if array.dtype.kind in "SU":
        return dtypes.BYTES if array.dtype.kind == "S" else dtypes.TEXT
    kinds = set(map(type, array.ravel()))
    if array.dtype.kind == "O" and all(issubclass(kind, bytes) for kind in kinds):
        return dtypes.BYTES
    if all(issubclass(kind, str) for kind in kinds):
        return dtypes.TEXT
    names = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise dtypes.cannot_convert(f"an array of {names} objects", "a tensor of all bytes or all str")


def to_utf8(texts: Sequence[str]) -> list[bytes]:
    try:
        return list(map(str.encode, texts))
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"the text is not valid Unicode: {error}") from None


def pack(elements: Sequence[Any], dtype: DType) -> bytes:
    if dtype is dtypes.BYTES:
        data = b"".join(elements)
    elif (text := "".join(elements)).isascii():
        data = text.encode()
    else:
        del text
        return pack(to_utf8(elements), dtypes.BYTES)
    return b"".join((np.fromiter(map(len, elements), np.uint64, len(elements)).data, data))


def unpack(data: bytes, count: int, dtype: DType) -> list[Any]:
    """`data` must be private: its lengths are read before its elements."""
    start = 8 * count
    if start > len(data):
        raise InvalidArgumentError(f"{len(data)} bytes are too few for {count} strings")
    lengths = np.frombuffer(data, np.uint64, count)
    if count > _MANY and len(data) < _SHORT * count and data.find(0, start) < 0:
        ends = lengths.cumsum()
        if lengths.max() < len(data) and ends.max() == ends[-1] == len(data) - start:
            # With a NUL between them, one call of `split` makes them all.
            body = np.frombuffer(data, np.uint8, offset=start)
            joined = np.insert(body, ends[:-1].view(np.int64), 0).data
            if dtype is dtypes.TEXT:
                return str(joined, "utf-8").split("\0")
            return bytes(joined).split(b"\0")
    edges = list(itertools.accumulate(lengths.tolist(), initial=start))
    if edges[-1] != len(data):
        raise InvalidArgumentError(f"the strings need {edges[-1]} bytes, but {len(data)} came")
    spans = itertools.pairwise(edges)
    if dtype is dtypes.BYTES:
        return [data[begin:end] for begin, end in spans]
    return [data[begin:end].decode() for begin, end in spans]

"""The one table of element types: their names on the wire, in NumPy, in DLPack and in Triton."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..protos import tensorwire_pb2 as pb
from .errors import UnsupportedError
from .memo import cached_property
from .workers import import_shielded

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # As NumPy, ml_dtypes and PyTorch spell it. The wire's is DTYPE_<NAME>.
    itemsize: int  # 0 for bytes and text.
    dlpack: int | None
    triton: str | None
    extended: bool = False  # NumPy knows it only through ml_dtypes.

    @cached_property
    def wire(self) -> Any:
        return pb.DType.Value(f"DTYPE_{self.name.upper()}")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.extended:
            ml_dtypes = import_shielded("ml_dtypes")
            return np.dtype(getattr(ml_dtypes, self.name))  # type: ignore[no-any-return]
        return np.dtype(self.name if self.itemsize else object)

    @cached_property
    def carrier(self) -> np.dtype[Any]:
        """A type of the same width that every framework can exchange with NumPy."""
        return np.dtype(f"int{8 * self.itemsize}") if self.extended else self.numpy


TABLE = (
    DType("bool", 1, 6, "BOOL"),
    DType("int8", 1, 0, "INT8"),
    DType("int16", 2, 0, "INT16"),
    DType("int32", 4, 0, "INT32"),
    DType("int64", 8, 0, "INT64"),
    DType("uint8", 1, 1, "UINT8"),
    DType("uint16", 2, 1, "UINT16"),
    DType("uint32", 4, 1, "UINT32"),
    DType("uint64", 8, 1, "UINT64"),
    DType("float16", 2, 2, "FP16"),
    DType("float32", 4, 2, "FP32"),
    DType("float64", 8, 2, "FP64"),
    DType("complex64", 8, 5, None),
    DType("complex128", 16, 5, None),
    DType("bytes", 0, None, "BYTES"),
    DType("text", 0, None, "BYTES"),
    DType("bfloat16", 2, 4, "BF16", extended=True),
    DType("float8_e3m4", 1, 7, None, extended=True),
    DType("float8_e4m3", 1, 8, None, extended=True),
    DType("float8_e4m3b11fnuz", 1, 9, None, extended=True),
    DType("float8_e4m3fn", 1, 10, None, extended=True),
    DType("float8_e4m3fnuz", 1, 11, None, extended=True),
    DType("float8_e5m2", 1, 12, None, extended=True),
    DType("float8_e5m2fnuz", 1, 13, None, extended=True),
    DType("float8_e8m0fnu", 1, 14, None, extended=True),
)
BY_NAME = {dtype.name: dtype for dtype in TABLE}
BY_WIRE = {dtype.wire: dtype for dtype in TABLE}
BY_DLPACK = {(dtype.dlpack, 8 * dtype.itemsize): dtype for dtype in TABLE if dtype.itemsize}
BY_NUMPY = {dtype.numpy: dtype for dtype in TABLE if dtype.itemsize and not dtype.extended}
UINT8, BYTES, TEXT = BY_NAME["uint8"], BY_NAME["bytes"], BY_NAME["text"]


def cannot_convert(source: object, target: str) -> UnsupportedError:
    return UnsupportedError(f"cannot convert {source} to {target}")


@functools.lru_cache(256, typed=True)
def numeric(spelling: Any) -> DType:
    """The row for a type of fixed width, given by name or as any framework's dtype."""
    name = str(spelling).removeprefix("torch.")
    if name not in BY_NAME and spelling is not None:
        try:
            name = np.dtype(spelling).name
        except (TypeError, ValueError):
            pass
    dtype = BY_NAME.get(name)
    if dtype is None or not dtype.itemsize:
        raise cannot_convert(spelling, "a numeric tensorwire dtype")
    return dtype


def parse(spelling: Any) -> DType:
    """The type that a caller asks for."""
    if not isinstance(spelling, Hashable):
        raise cannot_convert(spelling, "a numeric tensorwire dtype")
    return _parse(spelling)


@functools.lru_cache(256, typed=True)
def _parse(spelling: Any) -> DType:
    dtype = numeric(spelling)
    if str(spelling).startswith(">"):
        raise cannot_convert(spelling, f"{dtype.name} without changing its byte order")
    return dtype

"""Reading and writing DLPack capsules."""

import ctypes
import functools
import operator
from ctypes import c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from . import dtypes
from .device import Device
from .dtypes import Array, DType
from .errors import InvalidArgumentError, UnsupportedError
from .limits import MAX_RANK


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_void_p), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", _Deleter),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


_get_name = _api("PyCapsule_GetName", c_char_p)
_get_pointer = _api("PyCapsule_GetPointer", c_void_p, c_char_p)
_set_name = _api("PyCapsule_SetName", ctypes.c_int, c_char_p)

_STRUCTS: dict[bytes, Any] = {b"dltensor": _Legacy, b"dltensor_versioned": _Versioned}
# A capsule keeps the pointer to its name, so these must live for good.
_USED = {name: b"used_" + name for name in _STRUCTS}
_READ_ONLY = 1


class Memory(NamedTuple):
    """A tensor's memory, as any producer describes it."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # In bytes. None means row-major.
    dtype: DType
    device: Device
    readonly: bool
    owner: object


class _Consumed:
    """Gives a tensor back to its producer when the last view of it goes."""

    def __init__(self, managed: Any) -> None:
        if managed.deleter:
            self._give_back = functools.partial(managed.deleter, ctypes.addressof(managed))

    _give_back: Any = int  # Calling this does nothing.
    # This finalizer runs no Python code, in which Ctrl-C would be swallowed and the tensor leaked.
    __del__: Any = property(operator.attrgetter("_give_back"))


def is_capsule(candidate: object) -> bool:
    return type(candidate).__name__ == "PyCapsule"


def _open(capsule: object) -> tuple[bytes, Any]:
    name = _get_name(capsule) if is_capsule(capsule) else None
    if name not in _STRUCTS:
        raise InvalidArgumentError("this is not a DLPack capsule, or it has been used already")
    return name, _STRUCTS[name].from_address(_get_pointer(capsule, name))


def request(producer: Any, stream: int | None) -> object:
    """A capsule from `producer`, in the newest form that it offers."""
    try:
        try:
            return producer.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:  # The protocol's way to say that it predates versions.
            return producer.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise dtypes.cannot_convert(type(producer).__name__, f"DLPack: {error}") from None


def consume(capsule: object) -> Memory:
    name, managed = _open(capsule)
    if getattr(managed, "major", 1) != 1:
        raise UnsupportedError(f"DLPack {managed.major} is not supported")
    tensor = managed.tensor
    dtype = dtypes.BY_DLPACK.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        source = f"DLPack type {tensor.code} ({tensor.bits} bits, {tensor.lanes} lanes)"
        raise dtypes.cannot_convert(source, "a tensorwire dtype")
    if not 0 <= tensor.ndim <= MAX_RANK:
        raise InvalidArgumentError(f"rank {tensor.ndim} is over the limit of {MAX_RANK}")
    device = Device((tensor.device_type, tensor.device_id))
    steps = tensor.strides[: tensor.ndim] if tensor.strides else None
    _set_name(capsule, _USED[name])
    return Memory(
        pointer=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=None if steps is None else tuple(step * dtype.itemsize for step in steps),
        dtype=dtype,
        device=device,
        readonly=bool(getattr(managed, "flags", 0) & _READ_ONLY),
        owner=_Consumed(managed),
    )


def export(array: Array, dtype: DType, device: Device, version: tuple[int, int] | None) -> object:
    """A capsule for the memory of `array`, labelled with a type and a device that NumPy lacks.

    NumPy makes the capsule, so that its deleter is compiled code and safe at any time.
    """
    capsule = (array.view(dtype.carrier) if dtype.extended else array).__dlpack__(
        max_version=version
    )
    tensor = _open(capsule)[1].tensor
    tensor.code = dtype.dlpack
    tensor.device_type, tensor.device_id = device.dlpack
    return capsule

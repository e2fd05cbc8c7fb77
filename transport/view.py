"""A tensor's memory, in the one form that the library works on."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .device import CPU, Device
from .dlpack import Memory, export
from .dtypes import Array, DType
from .errors import InvalidArgumentError
from .limits import MAX_RANK

ALIGNMENT = 64


class Origin:
    """The tensor that a view was taken from, in a framework where that is more than a pointer.

    Such a framework can free the memory of a tensor that is still alive, and tracks writes to it.
    """

    __slots__ = ("span",)

    span: tuple[int, int]  # The first address of the tensor's bytes, and the one after the last.

    def check(self) -> None:
        """Raises if the memory of the view has been freed."""
        raise NotImplementedError

    def is_current(self) -> bool:
        """Whether the tensor still has the address and layout of the view."""
        raise NotImplementedError

    def detach(self) -> None:
        """Stop keeping the tensor's history alive, because the view may be kept for long."""
        raise NotImplementedError

    def pin(self) -> None:
        """Forbid freeing the memory, where that can be done: it goes to code that cannot check."""
        raise NotImplementedError

    def before_write(self) -> None:
        """Tell the framework that the tensor is being changed in place."""
        raise NotImplementedError


class View:
    """`array` gives the address, shape and strides, and keeps the memory alive.

    On a GPU its address is not the host's: slice it, but never read or print it.
    """

    __slots__ = ("array", "committed", "device", "dtype", "origin", "ready", "weak")

    def __init__(
        self, array: Array, dtype: DType, device: Device = CPU, ready: tuple[Any, ...] = ()
    ) -> None:
        self.array = array
        self.dtype = dtype
        self.device = device
        self.ready = ready  # CUDA events that must be done before the memory is touched.
        self.committed = False  # It was placed on its device by name.
        self.weak = False  # JAX's weak type.
        self.origin: Origin | None = None

    def but(self, array: Array, dtype: DType) -> "View":
        """Another way to see the same memory."""
        view = View(array, dtype, self.device, self.ready)
        view.committed, view.weak = self.committed, self.weak and dtype is self.dtype
        view.origin = self.origin
        return view

    def checked(self) -> "View":
        """This view, unless its memory has been freed since it was taken."""
        if self.origin is not None:
            self.origin.check()
        return self

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> object:
        """Only for memory that is ready to use."""
        return export(self.array, self.dtype, self.device, max_version)

    @classmethod
    def of(cls, memory: Memory) -> "View":
        raw = np.asarray(_Foreign(memory))
        return cls(raw.view(memory.dtype.numpy), memory.dtype, memory.device)

    def unlocked(self) -> Array:
        """The array, without its read-only flag."""
        array = self.array
        memory = address(array), array.shape, array.strides, self.dtype, self.device
        return View.of(Memory(*memory, readonly=False, owner=array)).array


class _Foreign:
    """Shows NumPy memory that something else owns, and keeps that owner alive."""

    def __init__(self, memory: Memory) -> None:
        if not memory.pointer and all(memory.shape):
            raise InvalidArgumentError("the tensor has elements, but a null pointer")
        self.owner = memory.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (memory.pointer or ALIGNMENT, memory.readonly),  # NumPy allocates for null.
            "shape": memory.shape,
            "strides": memory.strides,
            "typestr": memory.dtype.carrier.str,
        }


def identity(array: Array) -> object:
    """Equal for arrays that read the same memory in the same way."""
    return address(array), array.shape, array.strides, array.dtype


def address(array: Array) -> int:
    pointer: int = array.__array_interface__["data"][0]
    return pointer


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    buffer = np.empty(count_elements(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -address(buffer) % ALIGNMENT)


def parse_shape(shape: Iterable[Any] | int) -> tuple[int, ...]:
    """A shape from a caller, checked."""
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise InvalidArgumentError(
            f"this {type(shape).__name__} is not a shape: give an int, or a sequence of ints"
        ) from None
    if any(size.bit_length() > 64 for size in sizes):  # Too long to multiply, or even to print.
        raise InvalidArgumentError("the shape overflows")
    count_elements(sizes)
    return sizes


def count_elements(shape: tuple[int, ...] | list[int]) -> int:
    """The number of elements, for a shape that NumPy can represent with any of our dtypes."""
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(f"rank {len(shape)} is over the limit of {MAX_RANK}")
    extent = count = 1
    for size in shape:
        if size > 0:
            extent *= size
        elif size:
            raise InvalidArgumentError(f"shape {tuple(shape)} has a negative dimension")
        else:
            count = 0
    if extent >> 59:
        raise InvalidArgumentError(f"shape {tuple(shape)} overflows")
    return count * extent


def split(array: Array, limit: int) -> Iterator[Array]:
    """Slices of at most `limit` bytes which, each in row-major order, make up `array`."""
    if array.nbytes <= limit:
        yield array
    elif rows := limit // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in range(len(array)):
            yield from split(array[row, ...], limit)


def raw_bytes(array: Array) -> memoryview:
    """The bytes of a contiguous array, whatever its dtype."""
    return array.reshape(-1).view(np.uint8).data

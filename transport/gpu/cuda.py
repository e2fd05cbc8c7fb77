"""Every call into CUDA, through CuPy. There is no logic here, so that tests can stand in for it.

Pointers and foreign streams are ints. Copies only queue on their stream.
"""

import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..dtypes import Array
from ..errors import Error, ResourceExhaustedError
from ..view import address

P = ParamSpec("P")
T = TypeVar("T")

_INFER_DIRECTION = 4
_OUT_OF_MEMORY = 2
_SAME_WIDTH = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


@functools.cache
def _cupy() -> Any:
    import cupy

    return cupy


@functools.cache
def _pools() -> tuple[Any, Any]:
    return _cupy().cuda.MemoryPool(), _cupy().cuda.PinnedMemoryPool()


def _checked(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (ImportError, MemoryError, OSError, RuntimeError) as error:
            full = isinstance(error, MemoryError) or getattr(error, "status", 0) == _OUT_OF_MEMORY
            raise (ResourceExhaustedError if full else Error)(f"CUDA: {error}") from None

    return checked


def has_driver() -> bool:
    """Answers without loading CUDA. The files are those of Linux, WSL and Jetson."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")))


def has_cupy() -> bool:
    return sys.modules.get("cupy") is not None or importlib.util.find_spec("cupy") is not None


@_checked
def uuids() -> list[bytes]:
    runtime = _cupy().cuda.runtime
    count = runtime.getDeviceCount()
    return [runtime.getDeviceProperties(n)["uuid"][:16].ljust(16, b"\0") for n in range(count)]


@_checked
def current_device() -> int:
    return int(_cupy().cuda.runtime.getDevice())


@_checked
def device_of(pointer: int) -> int:
    return int(_cupy().cuda.runtime.pointerGetAttributes(pointer).device)


@_checked
def current_stream(device: int) -> int:
    with _cupy().cuda.Device(device):
        return int(_cupy().cuda.get_current_stream().ptr)


@_checked
def new_stream(device: int) -> Any:
    """An object with `ptr`. The stream waits for no other unless it is told to."""
    with _cupy().cuda.Device(device):
        return _cupy().cuda.Stream(non_blocking=True)


@_checked
def record(device: int, stream: int) -> Any:
    """An event that is done once all the work now on `stream` is."""
    with _cupy().cuda.Device(device):
        event = _cupy().cuda.Event(disable_timing=True)
        _cupy().cuda.runtime.eventRecord(event.ptr, stream)
    return event


@_checked
def follow(device: int, stream: int, event: Any) -> None:
    with _cupy().cuda.Device(device):
        _cupy().cuda.runtime.streamWaitEvent(stream, event.ptr)


def is_done(event: Any) -> bool:
    return bool(event.done)


@_checked
def wait(event: Any) -> None:
    event.synchronize()


@_checked
def synchronize(device: int) -> None:
    _cupy().cuda.Device(device).synchronize()


@_checked
def copy(device: int, stream: Any, target: int, source: int, size: int) -> None:
    with _cupy().cuda.Device(device):
        _cupy().cuda.runtime.memcpyAsync(target, source, size, _INFER_DIRECTION, stream.ptr)


@_checked
def copy_strided(device: int, stream: Any, target: Array, source: Array) -> None:
    """Both arrays describe memory on `device`."""
    bits = _SAME_WIDTH[source.itemsize]
    with _cupy().cuda.Device(device), stream:
        to_cupy(device, target.view(bits))[...] = to_cupy(device, source.view(bits))


@_checked
def allocate(device: int | None, size: int) -> tuple[int, object]:
    """A pointer and its owner, from a pool. With no device it is pinned host memory.

    The memory is handed out again as soon as the owner dies, whatever is still queued on it.
    """
    if device is None:
        owner = _pools()[1].malloc(size)
    else:
        with _cupy().cuda.Device(device), _cupy().cuda.Stream.null:
            owner = _pools()[0].malloc(size)
    return owner.ptr, owner


@_checked
def trim(device: int) -> None:
    """Give what is free in the pools back to the driver."""
    with _cupy().cuda.Device(device):
        for pool in _pools():
            pool.free_all_blocks()


@_checked
def export(device: int, size: int) -> tuple[int, bytes]:
    """A zeroed allocation of its own, and its IPC handle."""
    runtime = _cupy().cuda.runtime
    with _cupy().cuda.Device(device):
        pointer = runtime.malloc(size)
        try:
            runtime.memset(pointer, 0, size)
            runtime.streamSynchronize(0)
            return pointer, runtime.ipcGetMemHandle(pointer)
        except RuntimeError:
            runtime.free(pointer)
            raise


@_checked
def free_export(device: int, pointer: int) -> None:
    with _cupy().cuda.Device(device):
        _cupy().cuda.runtime.free(pointer)


@_checked
def open_import(device: int, handle: bytes) -> tuple[int, int]:
    """The pointer, and the size as the driver knows it."""
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    with _cupy().cuda.Device(device):
        pointer = _cupy().cuda.runtime.ipcOpenMemHandle(handle)
        ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2(
            ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(pointer)
        )
    return pointer, max(0, base.value + size.value - pointer)


@_checked
def close_import(device: int, pointer: int) -> None:
    with _cupy().cuda.Device(device):
        _cupy().cuda.runtime.ipcCloseMemHandle(pointer)


@_checked
def to_cupy(device: int, array: Array) -> Any:
    """A CuPy array on the memory that `array` describes, which it keeps alive."""
    cupy = _cupy()
    memory = cupy.cuda.UnownedMemory(address(array), array.nbytes, array, device)
    with cupy.cuda.Device(device):
        return cupy.ndarray(
            array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0), array.strides
        )

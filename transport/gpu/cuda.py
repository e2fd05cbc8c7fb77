"""Every call into CUDA: through CuPy, or straight to the driver where CuPy lacks the call.

Pointers, streams and events are plain ints, so that no finalizer calls CUDA. A function that takes
a device makes it the thread's current one and leaves it so. Call those on a GPU thread only: see
threads.py. The questions at the top change nothing, and any thread may ask them.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, ParamSpec, TypeVar

from .. import forks
from ..dtypes import Array
from ..errors import Error, ResourceExhaustedError, UnsupportedError
from ..interrupts import raise_if_interrupt
from ..view import address

P = ParamSpec("P")
T = TypeVar("T")

FORKED = "CUDA does not work in a process that was forked after it started"
LEGACY_STREAM = 1
HANDLE_SIZE = 64
MAX_PITCH = (1 << 31) - 1

_DRIVER = "libcuda.so.1"
_UUID_SIZE = 16
# Status codes, which the driver and the runtime share.
_OUT_OF_MEMORY, _NOT_INITIALIZED, _NOT_READY = 2, 3, 600
_PEER_ALREADY_ENABLED, _CAPTURE_IMPLICIT = 704, 906
# Flags and enumerators, from CUDA's headers.
_INFER_DIRECTION = 4
_NON_BLOCKING = _PORTABLE = _LAZY_PEER_ACCESS = 1
_NO_TIMING = _RELAXED_CAPTURE = 2
_DEVICE_ORDINAL = 9

_SAME_WIDTH = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * HANDLE_SIZE),)


class _Process:
    """Whether this is a child that was forked after anything in its parent had started CUDA."""

    started = forked = False

    def before_fork(self) -> None:
        if not self.started and has_driver():
            with contextlib.suppress(AttributeError, OSError):  # Nothing has loaded the driver.
                driver = ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD)
                self.started = driver.cuCtxGetCurrent(byref(c_void_p())) != _NOT_INITIALIZED

    def in_child(self) -> None:
        self.forked = self.started


PROCESS = forks.in_child(_Process(), _Process.in_child)
forks.before(PROCESS, _Process.before_fork)
_thread = threading.local()
_spare_streams: defaultdict[int, list[int]] = defaultdict(list)


@functools.cache
def _cupy() -> Any:
    import cupy

    return cupy


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(_DRIVER)


class _DriverError(RuntimeError):
    def __init__(self, name: str, status: int) -> None:
        super().__init__(f"{name} failed with error {status}")
        self.status = status


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise _DriverError(name, status)


def _call_if_exported(name: str, *arguments: object) -> bool:
    """For a call that we can do without. A library that stands in for the driver may lack it."""
    if is_exported := hasattr(_driver(), name):
        _call(name, *arguments)
    return is_exported


def _checked(function: Callable[P, T]) -> Callable[P, T]:
    """Turns whatever CuPy or the driver raises into one of our errors."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if PROCESS.forked:
            raise UnsupportedError(FORKED)
        try:
            return function(*args, **kwargs)
        except Error:
            raise
        except Exception as error:
            if not hasattr(error, "status"):  # It is not CUDA's own.
                raise_if_interrupt(error)
            full = isinstance(error, MemoryError) or getattr(error, "status", 0) == _OUT_OF_MEMORY
            text = str(error) if hasattr(error, "status") else f"{type(error).__name__}: {error}"
            place = f"in {function.__name__}, in process {os.getpid()}"
            kind = ResourceExhaustedError if full else Error
            raise kind(f"CUDA: {text.strip()} ({place})") from None

    return checked


def has_driver() -> bool:
    """Answers without loading CUDA. The files are those of Linux, WSL and Jetson."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")))


def has_cupy() -> bool:
    return sys.modules.get("cupy") is not None or importlib.util.find_spec("cupy") is not None


def _driver_device(device: int) -> c_int:
    _call_if_exported("cuDeviceGet", byref(handle := c_int(device)), device)
    return handle


@_checked
def uuids() -> list[bytes]:
    runtime, found = _cupy().cuda.runtime, []
    count = runtime.getDeviceCount()
    PROCESS.started = True
    for device in range(count):
        uuid = runtime.getDeviceProperties(device)["uuid"][:_UUID_SIZE]
        if len(uuid) < _UUID_SIZE:  # Before 14.3, CuPy cuts it at its first zero byte.
            whole = ctypes.create_string_buffer(_UUID_SIZE)
            _call("cuDeviceGetUuid_v2", whole, _driver_device(device))
            uuid = whole.raw
        found.append(uuid)
    return found


@_checked
def has_context(device: int) -> bool:
    flags, active = c_uint(), c_int()
    state = _driver_device(device), byref(flags), byref(active)
    _call_if_exported("cuDevicePrimaryCtxGetState", *state)
    return bool(active.value)


@_checked
def can_access_peer(device: int, peer: int) -> bool:
    return bool(_cupy().cuda.runtime.deviceCanAccessPeer(device, peer))


@_checked
def current_device() -> int:
    return int(_cupy().cuda.runtime.getDevice())


@_checked
def current_stream(device: int) -> tuple[int, object]:
    """CuPy's, with the object that keeps it alive. Another library's stream has None."""
    stream = _cupy().cuda.get_current_stream(device)
    return stream.ptr, stream if type(stream) is _cupy().cuda.Stream else None


@_checked
def device_of(pointer: int) -> int:
    _call("cuPointerGetAttribute", byref(device := c_int()), _DEVICE_ORDINAL, c_uint64(pointer))
    return device.value


def to_cupy(device: int, array: Array) -> Any:
    """A CuPy array on the memory that `array` describes, which it keeps alive. No CUDA call."""
    cupy = _cupy()
    memory = cupy.cuda.UnownedMemory(address(array), array.nbytes, array, device)
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0), array.strides)


# The rest is for GPU threads only.


def _runtime_on(device: int) -> Any:
    """CuPy's runtime module, once `device` is this thread's current one."""
    runtime = _cupy().cuda.runtime
    if getattr(_thread, "device", None) != device:
        runtime.setDevice(device)
        # By default, a thread that allocates or waits invalidates another thread's graph capture.
        _call_if_exported("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED_CAPTURE)))
        _thread.device = device
    return runtime


@_checked
def enable_peer_access(device: int, peer: int) -> None:
    try:
        _runtime_on(device).deviceEnablePeerAccess(peer)
    except RuntimeError as error:
        if getattr(error, "status", 0) != _PEER_ALREADY_ENABLED:
            raise


@_checked
def new_stream(device: int, blocking: bool) -> int:
    """A blocking stream waits for the legacy stream. Any other waits only where it is told to."""
    return int(_runtime_on(device).streamCreateWithPriority(0 if blocking else _NON_BLOCKING, 0))


def take_stream(device: int) -> int:
    """One that does not block, and that no other thread uses until it is given back."""
    try:
        return _spare_streams[device].pop()
    except IndexError:
        return new_stream(device, blocking=False)


def give_stream_back(device: int, stream: int) -> None:
    _spare_streams[device].append(stream)


@_checked
def is_capturing(device: int, stream: int) -> bool:
    """Whether work on `stream` would now go into a graph, or would invalidate a capture."""
    _runtime_on(device)
    try:
        _call_if_exported("cuStreamIsCapturing", c_void_p(stream), byref(state := c_int()))
    except _DriverError as error:
        if error.status != _CAPTURE_IMPLICIT:
            raise
        return True
    return bool(state.value)


@_checked
def wait_for_stream(device: int, stream: int) -> None:
    _runtime_on(device).streamSynchronize(stream)


@_checked
def new_event(device: int) -> int:
    return int(_runtime_on(device).eventCreateWithFlags(_NO_TIMING))


@_checked
def record(device: int, stream: int, event: int) -> None:
    _runtime_on(device).eventRecord(event, stream)


@_checked
def follow(device: int, stream: int, event: int) -> None:
    _runtime_on(device).streamWaitEvent(stream, event)


@_checked
def is_done(device: int, event: int) -> bool:
    status = _runtime_on(device).eventQuery(event)
    if status not in (0, _NOT_READY):
        raise _DriverError("cudaEventQuery", status)
    return not status


@_checked
def wait_for_event(device: int, event: int) -> None:
    _runtime_on(device).eventSynchronize(event)


@_checked
def copy(device: int, stream: int, target: int, source: int, size: int) -> None:
    _runtime_on(device).memcpyAsync(target, source, size, _INFER_DIRECTION, stream)


@_checked
def copy_rows(
    device: int,
    stream: int,
    target: tuple[int, int],
    source: tuple[int, int],
    width: int,
    rows: int,
) -> None:
    """Each end is a pointer, and the distance in bytes from one row to the next."""
    runtime = _runtime_on(device)
    if rows == 1:  # It may be wider than a pitch can be.
        runtime.memcpyAsync(target[0], source[0], width, _INFER_DIRECTION, stream)
    else:
        runtime.memcpy2DAsync(*target, *source, width, rows, _INFER_DIRECTION, stream)


class _ForeignStream:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


@_checked
def copy_by_kernel(device: int, stream: int, target: Array, source: Array) -> None:
    """Both arrays describe memory on `device`, in any layout. CuPy needs NVRTC for this."""
    _runtime_on(device)
    bits = _SAME_WIDTH[source.itemsize]
    with _cupy().cuda.Stream.from_external(_ForeignStream(stream)):
        to_cupy(device, target.view(bits))[...] = to_cupy(device, source.view(bits))


@_checked
def allocate(device: int, size: int, pinned: bool) -> int:
    """Pinned host memory serves every GPU, but needs the context of one to be allocated."""
    runtime = _runtime_on(device)
    return int(runtime.hostAlloc(size, _PORTABLE) if pinned else runtime.malloc(size))


@_checked
def free(device: int, pointer: int, pinned: bool) -> None:
    runtime = _runtime_on(device)
    (runtime.freeHost if pinned else runtime.free)(pointer)


@_checked
def allocate_exported(device: int, size: int) -> tuple[int, bytes]:
    """Zeroed memory, and its IPC handle."""
    runtime, stream = _runtime_on(device), take_stream(device)
    pointer = runtime.malloc(size)
    try:
        fill = c_uint64(pointer), 0, c_size_t(size), c_void_p(stream)
        if not _call_if_exported("cuMemsetD8Async", *fill):
            runtime.memset(pointer, 0, size)
            runtime.streamSynchronize(LEGACY_STREAM)
        runtime.streamSynchronize(stream)
        return pointer, bytes(runtime.ipcGetMemHandle(pointer))
    except Exception:
        runtime.free(pointer)
        raise
    finally:
        give_stream_back(device, stream)


@_checked
def open_import(device: int, handle: bytes) -> tuple[int, int]:
    """The pointer, and the size as the driver knows it.

    CuPy's own call holds the GIL, and in 14.3 it rejects any handle with a byte of 0x80 or more.
    """
    runtime = _runtime_on(device)
    pointer, base, size = c_uint64(), c_uint64(), c_size_t()
    opaque = _Handle.from_buffer_copy(handle)
    _call("cuIpcOpenMemHandle_v2", byref(pointer), opaque, _LAZY_PEER_ACCESS)
    try:
        _call("cuMemGetAddressRange_v2", byref(base), byref(size), pointer)
    except _DriverError:
        runtime.ipcCloseMemHandle(pointer.value)
        raise
    return pointer.value, base.value + size.value - pointer.value


@_checked
def close_import(device: int, pointer: int) -> None:
    _runtime_on(device).ipcCloseMemHandle(pointer)

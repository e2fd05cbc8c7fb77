"""A strict stand-in for transport/gpu/cuda.py. Passing against it is not a run on a GPU.

- A device pointer faults if the host touches it. The bytes are in a second mapping.
- Nothing on a stream runs until somebody waits for it, so a missing wait gives wrong bytes.
- The pools hand freed memory out again at once, filled with junk.
- Handles work only in another process, on the same GPU, and within one PID namespace.
- What CUDA leaves undefined ends the process, and is written to the file $GPU_VIOLATIONS.
"""

import collections
import ctypes
import fcntl
import inspect
import itertools
import mmap
import os
import struct
import sys
import threading
import traceback
import types

import numpy as np
from tensorwire.transport.errors import Error, ResourceExhaustedError
from tensorwire.transport.gpu import cuda
from tensorwire.transport.memory import libc
from tensorwire.transport.view import address

VISIBLE = [int(n) for n in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if n]
CAPACITY = int(os.environ.get("GPU_CAPACITY", 1 << 32))
_HANDLE = struct.Struct("<16s16sII24x")

stats = collections.Counter()
current = threading.local()
_lock = threading.RLock()
_allocations = {}  # By device pointer. None as the device means pinned host memory.
_spare = collections.defaultdict(list)
_streams = {}
_stream_numbers = itertools.count(100)
_started_in = None


def require(condition, rule):
    if not condition:
        with open(os.environ["GPU_VIOLATIONS"], "a") as file:
            print(rule, *traceback.format_stack(), file=file)
        os._exit(70)


def _enter(device=None):
    global _started_in
    _started_in = _started_in or os.getpid()
    require(_started_in == os.getpid(), "CUDA was used in a forked child")
    require(device is None or 0 <= device < len(VISIBLE), "no such device")


class _Allocation:
    def __init__(self, device, size, fd=None):
        self.device, self.size, self.imported = device, size, fd is not None
        if fd is None:
            if device is not None and used() + size > CAPACITY:
                raise ResourceExhaustedError("CUDA: out of memory")
            self.name = os.urandom(8).hex()
            fd = libc.memfd_create(self.name, 1)  # MFD_CLOEXEC
            os.ftruncate(fd, size)
        self.fd = fd
        self.real = libc.map_file(fd, size, mmap.MAP_SHARED)
        self.fake = self.real if device is None else libc.map_file(fd, size, mmap.MAP_SHARED, 0)
        self.pointer = ctypes.addressof(self.fake)
        _allocations[self.pointer] = self

    def release(self):
        del _allocations[self.pointer]
        self.close_file()

    def close_file(self):
        if self.fd is not None:
            os.close(self.fd)
        self.fd = None


def used():
    mine = [a for a in list(_allocations.values()) if a.device is not None and not a.imported]
    return sum(allocation.size for allocation in mine)


def _find(pointer):
    near = (a for a in list(_allocations.values()) if 0 <= pointer - a.pointer < a.size)
    return next(near, None)


def resolve(array):
    """A host array on the real bytes of a device array."""
    allocation = _find(address(array))
    require(allocation, "the memory has been freed")
    low, high = np.lib.array_utils.byte_bounds(array)
    require(allocation.pointer <= low and high <= allocation.pointer + allocation.size, "overrun")
    offset = address(array) - allocation.pointer
    return np.ndarray(array.shape, array.dtype, allocation.real, offset, array.strides)


class Stream:
    def __init__(self, device, number=None):
        self.device, self.ptr = device, number or next(_stream_numbers)
        self.work, self.done = collections.deque(), 0
        _streams[device, self.ptr] = self

    def run_until(self, position):
        with _lock:
            while self.done < position:
                self.work.popleft()()
                self.done += 1

    def event(self):
        with _lock:
            return self, self.done + len(self.work)


def stream_of(device, number):
    with _lock:
        if number in (0, 1) and (device, 1) not in _streams:
            Stream(device, 1)
    require((device, number or 1) in _streams, "the stream belongs to another device")
    return _streams[device, number or 1]


class ndarray:
    """As much of CuPy's array as tensorwire looks at."""

    def __init__(self, device, layout):
        self.layout, self.shape, self.strides = layout, layout.shape, layout.strides
        self.dtype = layout.dtype
        self.device = types.SimpleNamespace(id=device)
        self.data = types.SimpleNamespace(ptr=address(layout))

    def __getitem__(self, index):
        return ndarray(self.device.id, self.layout[index])

    def transpose(self, *axes):
        return ndarray(self.device.id, self.layout.transpose(*axes))


class _Pooled:
    def __init__(self, allocation):
        self.allocation, self.spare = allocation, _spare[allocation.device, allocation.size]

    def __del__(self):
        self.spare.append(self.allocation)


# What follows replaces the functions of the same names.


def has_driver():
    return True


def has_cupy():
    return True


def uuids():
    _enter()
    return [bytes([0, number]) * 8 for number in VISIBLE]


def current_device():
    _enter()
    return 0


def device_of(pointer):
    return _find(pointer).device


def current_stream(device):
    _enter(device)
    stream = getattr(current, "stream", None)
    return stream.ptr if stream and stream.device == device else 0


def new_stream(device):
    _enter(device)
    return Stream(device)


def record(device, stream):
    _enter(device)
    return stream_of(device, stream).event()


def follow(device, stream, event):
    stream_of(device, stream).work.append(lambda: wait(event))


def is_done(event):
    return event[0].done >= event[1]


def wait(event):
    _enter()
    event[0].run_until(event[1])


def synchronize(device):
    _enter(device)
    for stream in list(_streams.values()):
        if stream.device == device:
            wait(stream.event())


def copy(device, stream, target, source, size):
    _enter(device)
    require(stream.device == device, "the stream belongs to another device")
    ends = [_find(target), _find(source)]
    require(any(end and end.device is not None for end in ends), "neither end is on a GPU")
    stats["device" if all(end and end.device is not None for end in ends) else "host"] += size

    def real(pointer, end):
        if end is None:
            return pointer
        require(_allocations.get(end.pointer) is end, "the memory was freed under a copy")
        require(pointer + size <= end.pointer + end.size, "overrun")
        return ctypes.addressof(end.real) + pointer - end.pointer

    stream.work.append(lambda: ctypes.memmove(real(target, ends[0]), real(source, ends[1]), size))


def copy_strided(device, stream, target, source):
    _enter(device)
    owners = {_find(address(array)).device for array in (target, source)}
    require(owners == {device} == {stream.device}, "a kernel ran on the wrong device")
    arrays = resolve(target), resolve(source)  # Without the owners: a kernel keeps nothing alive.
    stream.work.append(lambda: np.copyto(*arrays))


def allocate(device, size):
    _enter(device)
    with _lock:
        spare = _spare[device, size]
        allocation = spare.pop() if spare else _Allocation(device, size)
    allocation.close_file()
    ctypes.memset(allocation.real, 0xAB, size)
    return allocation.pointer, _Pooled(allocation)


def trim(device):
    with _lock:
        for spare in list(_spare.values()):
            while spare:
                spare.pop().release()


def export(device, size):
    _enter(device)
    require(size % (2 << 20) == 0, "the driver would export this allocation's neighbours")
    allocation = _Allocation(device, size)
    stats["exported"] += size
    handle = _HANDLE.pack(allocation.name.encode(), uuids()[device], os.getpid(), allocation.fd)
    return allocation.pointer, handle


def free_export(device, pointer):
    _enter(device)
    allocation = _allocations[pointer]
    try:
        fcntl.lockf(allocation.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        require(False, "the exporter freed memory that is still open")
    stats["exported"] -= allocation.size
    allocation.release()


def open_import(device, handle):
    _enter(device)
    require(type(handle) is bytes and len(handle) == 64, "a handle is 64 bytes")
    name, uuid, pid, fd = _HANDLE.unpack(handle)
    path = f"/proc/{pid}/fd/{fd}"
    try:
        if pid == os.getpid() or name.decode() not in os.readlink(path):
            raise OSError
        fd = os.open(path, os.O_RDWR)
    except (OSError, ValueError):
        raise Error("CUDA: cudaErrorDeviceUninitialized: invalid device context") from None
    require(uuid == uuids()[device], "the handle is of another GPU")
    fcntl.lockf(fd, fcntl.LOCK_SH)
    stats["opened"] += 1
    allocation = _Allocation(device, os.fstat(fd).st_size, fd)
    return allocation.pointer, allocation.size


def close_import(device, pointer):
    _enter(device)
    require(pointer in _allocations, "closed twice")
    _allocations[pointer].release()


def to_cupy(device, array):
    return ndarray(device, array)


def replaced():
    """The public functions of the real module."""
    functions = inspect.getmembers(cuda, inspect.isfunction)
    return [name for name, item in functions if item.__module__ == cuda.__name__ and name[0] != "_"]


def install():
    for name in replaced():
        setattr(cuda, name, globals()[name])
    sys.modules["cupy"] = types.SimpleNamespace(ndarray=ndarray)

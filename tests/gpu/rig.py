"""What a user does with a GPU, through CuPy: on hardware, or over the fake CUDA.

Importing this installs the fake, unless $TENSORWIRE_TEST_GPU is "real".
"""

import collections
import contextlib
import os

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport.gpu import cuda, exports, pool
from tensorwire.transport.gpu.devices import DEVICES
from tensorwire.transport.tensor import view_of
from tensorwire.transport.view import address

from . import fake

if reason := fake.why_not():
    pytest.skip(reason, allow_module_level=True)

REAL = os.environ.get("TENSORWIRE_TEST_GPU") == "real"
only_fake = pytest.mark.skipif(REAL, reason="only the fake CUDA can show this")

if not REAL:
    fake.install()
    cuda.has_driver = lambda: True
    DEVICES._found = None

import cupy  # noqa: E402

runtime = cupy.cuda.runtime
two_gpus = pytest.mark.skipif("len(rig.DEVICES.uuids) < 2", reason="it needs two GPUs")
_SPIN = """extern "C" __global__ void spin()
{ long long start = clock64(); while (clock64() - start < 400000000) {} }"""
_streams = {}
_sources = collections.deque(maxlen=8)  # Of copies that are still queued.


def _on(device):
    """Leaving a Device block selects the earlier GPU, which makes a context there."""
    is_current = device in (None, runtime.getDevice())
    return contextlib.nullcontext() if is_current else cupy.cuda.Device(device)


def _copy_now(device, target, source, size):
    """It waits for nothing else, so it sees whatever the memory holds at this moment."""
    with _on(device):
        if device not in _streams:
            _streams[device] = runtime.streamCreateWithFlags(1)
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, _streams[device])
        runtime.streamSynchronize(_streams[device])


def empty(shape, dtype, device=None):
    with _on(device):
        return cupy.empty(shape, dtype)


def write(array, host):
    host = np.ascontiguousarray(host, array.dtype)
    assert array.flags.c_contiguous
    assert array.nbytes == host.nbytes
    if host.size:
        _copy_now(array.device.id, array.data.ptr, address(host), host.nbytes)


def upload(host, device=None):
    array = empty(host.shape, host.dtype, device)
    write(array, host)
    return array


def download(tensor):
    """The values of any GPU tensor, read at once: it must be ready."""
    view = view_of(tensor)
    array = view.array
    assert view.device.kind == "cuda"
    assert address(array) % 64 == 0 or not isinstance(tensor, tw.Tensor)
    if not array.size:
        return np.empty(array.shape, array.dtype)
    low, high = np.lib.array_utils.byte_bounds(array)
    host = np.empty(high - low, np.uint8)
    _copy_now(view.device.index, address(host), low, high - low)
    return np.ndarray(array.shape, array.dtype, host, address(array) - low, array.strides)


def slowly(target, source):
    """Queue `target[...] = source` on the current stream, behind a long kernel.

    The fake needs no kernel, since it puts all work off for as long as it may.
    """
    is_byte = isinstance(source, int) and target.itemsize == 1
    if not (is_byte or isinstance(source, cupy.ndarray)):
        _sources.append(source := upload(np.full(target.shape, source, target.dtype)))
    with _on(target.device.id):
        stream = cupy.cuda.get_current_stream().ptr
        if REAL:
            cupy.RawKernel(_SPIN, "spin")((1,), (1,), ())
        if is_byte:
            runtime.memsetAsync(target.data.ptr, source, target.nbytes, stream)
        else:
            ends = target.data.ptr, source.data.ptr
            runtime.memcpyAsync(*ends, target.nbytes, runtime.memcpyDefault, stream)


def side_stream():
    return cupy.cuda.Stream(non_blocking=True)


def used():
    """Bytes of GPU memory: those of this process over the fake, and of all on hardware."""
    if not REAL:
        return fake.used()
    free, total = runtime.memGetInfo()
    return total - free


def shorten_idle_period():
    """So that a test need not wait 10 s for the pools to shrink."""
    pool.IDLE_PERIOD = exports.IDLE_PERIOD = 0.3


def holds_nothing(stats):
    return not any(size for kind in ("gpu", "gpu_export") for size in stats["pools"][kind].values())


def contexts():
    return [device for device in range(len(DEVICES.uuids)) if cuda.has_context(device)]

"""What a user does with a GPU, on real hardware or on the stand-in."""

import contextlib
import os

import numpy as np
import tensorwire as tw
from tensorwire.transport.gpu import cuda
from tensorwire.transport.gpu.devices import DEVICES
from tensorwire.transport.view import address

REAL = os.environ.get("TENSORWIRE_TEST_GPU") == "real"

if REAL:
    import cupy

    _spin = cupy.RawKernel(
        'extern "C" __global__ void spin() '
        "{ long long start = clock64(); while (clock64() - start < 400000000) {} }",
        "spin",
    )

    def empty(shape, dtype, device=0):
        with cupy.cuda.Device(device):
            return cupy.empty(shape, dtype)

    def write(array, host):
        with array.device:
            array.set(np.ascontiguousarray(host).reshape(host.shape))
            array.device.synchronize()

    def read(array):
        with array.device, cupy.cuda.Stream(non_blocking=True):
            return array.get()

    def slowly(target, source):
        """Queue `target[...] = source` behind a long kernel, on the current stream."""
        _spin((1,), (1,), ())
        target[...] = source

    def side_stream():
        return cupy.cuda.Stream(non_blocking=True)

    def used():
        free, total = cupy.cuda.runtime.memGetInfo()
        return total - free

else:
    from . import standin

    standin.install()
    DEVICES._found = None

    def empty(shape, dtype, device=0):
        pointer, owner = cuda.allocate(
            device, max(int(np.prod(shape)) * np.dtype(dtype).itemsize, 1)
        )
        tensor = tw.Tensor.from_pointer(pointer, shape, dtype, f"cuda:{device}", owner)
        return standin.ndarray(device, tensor._view.array)

    def write(array, host):
        standin.resolve(array.layout)[...] = host

    def read(array):
        return standin.resolve(array.layout).copy()

    def slowly(target, source):
        device = target.device.id
        if isinstance(source, standin.ndarray):
            source = standin.resolve(source.layout)
        real = standin.resolve(target.layout)
        stream = standin.stream_of(device, cuda.current_stream(device))
        stream.work.append(lambda: np.copyto(real, source, casting="unsafe"))

    @contextlib.contextmanager
    def side_stream():
        standin.current.stream = stream = standin.Stream(0)
        try:
            yield stream
        finally:
            del standin.current.stream

    used = standin.used


def upload(host, device=0):
    array = empty(host.shape, host.dtype, device)
    write(array, host)
    return array


def download(tensor):
    """The values of any GPU tensor, read at once: it must be ready."""
    view = tw.Tensor(tensor)._view
    assert view.device.kind == "cuda"
    assert address(view.array) % 64 == 0 or not isinstance(tensor, tw.Tensor)
    bits = view.array.view(view.dtype.carrier)
    return read(cuda.to_cupy(view.device.index, bits)).view(view.array.dtype)

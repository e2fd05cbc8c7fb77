"""Copying a GPU tensor of any layout to or from the host, with no kernel.

CuPy compiles its kernels with NVRTC, which may not be installed. CUDA's copy engine needs none, and
can copy evenly spaced rows. So the tensor crosses in the order that it has in memory, and NumPy
changes that order on the host. Only its own elements are read or written, never the gaps.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dtypes import Array
from ..message import native
from ..view import address
from . import cuda

_Rows = tuple[int, int]  # A pointer, and the distance in bytes from one row to the next.


def download(device: int, stream: int, source: Array) -> Array:
    """The values of `source`, which describes GPU memory."""
    distinct = source[(*(slice(None if step else 1) for step in source.strides), ...)]
    host = _mirror(distinct)
    for on_gpu, on_host, width, rows in _row_copies(distinct, host):
        cuda.copy_rows(device, stream, on_host, on_gpu, width, rows)
    cuda.wait_for_stream(device, stream)
    return np.broadcast_to(host, source.shape)


def upload(device: int, stream: int, target: Array, values: Array) -> None:
    host = _mirror(target)
    np.copyto(host, values)
    try:
        for on_gpu, on_host, width, rows in _row_copies(target, host):
            cuda.copy_rows(device, stream, on_gpu, on_host, width, rows)
    finally:
        cuda.wait_for_stream(device, stream)


def _mirror(array: Array) -> Array:
    """A host array with no gaps, whose axes have the same order and direction in memory."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    dense = np.empty([array.shape[axis] for axis in order], native(array))
    return _forwards(dense.transpose(np.argsort(order)), array.strides)


def _forwards(array: Array, strides: tuple[int, ...]) -> Array:
    """`array`, with each axis reversed whose entry in `strides` is negative."""
    index: tuple[Any, ...] = (*(slice(None, None, -1 if step < 0 else 1) for step in strides), ...)
    forwards: Array = array[index]
    return forwards


def _row_copies(gpu: Array, host: Array) -> Iterator[tuple[_Rows, _Rows, int, int]]:
    """For each copy, its two ends, the bytes of a row and the number of rows."""
    gpu, host = _forwards(gpu, gpu.strides), _forwards(host, gpu.strides)
    # Each axis is its step on the host, its step on the GPU, and its length. Merge those that
    # continue each other, starting with the bytes of one element.
    axes = [(1, 1, gpu.itemsize)]
    for host_step, step, length in sorted(zip(host.strides, gpu.strides, gpu.shape, strict=True)):
        inner = axes[-1]
        if step == inner[1] * inner[2]:
            axes[-1] = *inner[:2], inner[2] * length
        elif length > 1:
            axes.append((host_step, step, length))
    width = axes.pop(0)[2]
    usable = [axis for axis in axes if width <= min(axis[:2]) and max(axis[:2]) <= cuda.MAX_PITCH]
    host_pitch, pitch, rows = max(usable, key=lambda axis: axis[2], default=(width, width, 1))
    if usable:
        axes.remove((host_pitch, pitch, rows))
    on_host, on_gpu = address(host), address(gpu)
    for index in np.ndindex(*(length for _, _, length in axes)):
        host_offset, offset = (
            sum(i * axis[end] for i, axis in zip(index, axes, strict=True)) for end in (0, 1)
        )
        yield (on_gpu + offset, pitch), (on_host + host_offset, host_pitch), width, rows

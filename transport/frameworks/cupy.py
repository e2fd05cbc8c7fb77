"""CuPy arrays."""

from typing import Any

from .. import dtypes
from ..device import gpu_device
from ..dlpack import Memory
from ..gpu import cuda
from ..view import View


def view(tensor: Any) -> View:
    layout = tensor.shape, tensor.strides, dtypes.numeric(tensor.dtype)
    return View.of(Memory(tensor.data.ptr, *layout, gpu_device(tensor.device.id), False, tensor))


def wrap(view: View) -> Any:
    try:
        return cuda.to_cupy(view.device.index or 0, view.array)
    except (TypeError, ValueError):
        raise dtypes.cannot_convert(
            view.dtype.name, 'this version of CuPy: ask for framework="torch" or "tensor"'
        ) from None

"""JAX arrays."""

from typing import Any

import jax
import numpy as np

from .. import dlpack, dtypes
from ..device import CPU, Device, gpu_device
from ..view import View


def view(tensor: Any) -> View:
    dtype = dtypes.numeric(tensor.dtype)
    try:
        device, *others = tensor.devices()
        if device.platform != "gpu" or others:  # Shards are gathered on the host.
            view = View(np.asarray(tensor), dtype)
        else:
            memory = dlpack.consume(dlpack.request(tensor.block_until_ready(), None))
            view = View.of(memory._replace(readonly=True))
        view.weak = bool(tensor.weak_type)
        return view
    except (AttributeError, RuntimeError, TypeError) as error:  # Deleted, or a tracer.
        raise dtypes.cannot_convert("this JAX array", f"a tensor: {error}") from None


def wrap(view: View) -> Any:
    array = _wrap(view)
    if not view.weak:
        return array
    convert = jax.lax.convert_element_type_p.bind
    return convert(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def _wrap(view: View) -> Any:
    if jax.dtypes.canonicalize_dtype(view.dtype.numpy) != view.dtype.numpy:
        raise dtypes.cannot_convert(
            view.dtype.name, "JAX while x64 is off: set jax_enable_x64, or send 32 bits"
        )
    if view.device.index is None:
        array = view.array
        if not view.committed:  # As a NumPy argument would be, so that it follows the model.
            return jax.device_put(array)
        if array.flags.carray and array.size and not view.dtype.extended:
            return jax.dlpack.from_dlpack(array)  # It takes a third less time.
        return jax.device_put(array, jax.local_devices(backend="cpu")[0])
    if jax.default_backend() != "gpu":
        raise dtypes.cannot_convert("a GPU tensor", 'JAX without CUDA: ask for device="cpu"')
    return jax.dlpack.from_dlpack(view)


def default_device() -> Device:
    """JAX commits an array on GPU memory to that GPU, which is harmless only if it has no other.

    Otherwise the tensor arrives on the host, and JAX places it from there.
    """
    if jax.default_backend() != "gpu" or jax.device_count() > 1:
        return CPU
    default = jax.config.jax_default_device
    if getattr(default, "platform", default) == "cpu":
        return CPU
    return gpu_device(jax.local_devices()[0].local_hardware_id)


def to_host(tensor: Any) -> Any:
    return np.asarray(tensor)


def to_gpu(tensor: Any, device: Device | None) -> Any:
    if device is None:
        return tensor  # It is on JAX's default device already.
    try:
        gpu = jax.local_devices(backend="gpu")[device.index or 0]
    except (IndexError, RuntimeError) as error:
        raise dtypes.cannot_convert("a host tensor", f"JAX on {device}: {error}") from None
    return jax.device_put(tensor, gpu).block_until_ready()

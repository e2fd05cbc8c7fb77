"""Tensors of any other library, through the protocols that they offer."""

from collections.abc import Callable
from typing import Any

from .. import dlpack, dtypes
from ..device import Device, gpu_device
from ..gpu import cuda
from ..gpu.devices import DEVICES
from ..gpu.events import mark_streams
from ..view import View, parse_shape


def viewer(candidate: object) -> Callable[[Any], View] | None:
    if dlpack.is_capsule(candidate):
        return view_capsule
    if hasattr(type(candidate), "__dlpack__"):
        return view_dlpack
    if hasattr(candidate, "__cuda_array_interface__"):
        return view_cuda_array
    return None


def view_capsule(capsule: object) -> View:
    return View.of(dlpack.consume(capsule))


def view_dlpack(producer: Any) -> View:
    where = getattr(producer, "__dlpack_device__", None)
    if where is None or Device(tuple(where())).is_cpu:
        return view_capsule(dlpack.request(producer, None))
    return _after(view_capsule(dlpack.request(producer, cuda.LEGACY_STREAM)), cuda.LEGACY_STREAM)


def view_cuda_array(producer: Any) -> View:
    interface = producer.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise dtypes.cannot_convert("a masked array", "a tensor: send its data and its mask")
    pointer, readonly = interface["data"]
    DEVICES.check(Device("cuda"))
    device = gpu_device(cuda.device_of(pointer) if pointer else DEVICES.current())
    strides = interface.get("strides")
    layout = parse_shape(interface["shape"]), strides and tuple(strides)
    memory = dlpack.Memory(
        pointer, *layout, dtypes.parse(interface["typestr"]), device, readonly, producer
    )
    return _after(View.of(memory), interface.get("stream"))


def _after(view: View, stream: int | None) -> View:
    if stream is not None and view.device.index is not None and DEVICES.uuids:
        view.ready = mark_streams(view.device.index, {stream: None})
    return view

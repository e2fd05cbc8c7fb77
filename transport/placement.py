"""Choosing the memory that each tensor of one message arrives in, when it is not plain host."""

from typing import Any

from . import dtypes, frameworks, places
from .device import CPU, Device
from .errors import Error
from .form import Form
from .gpu.copies import moved
from .gpu.devices import DEVICES, NO_CUPY
from .gpu.pool import POOL
from .plan import Leaf, Plan
from .view import View

_ANY_GPU = Device("cuda")


class Placement:
    """`targets` has a flat view for each part that the link should put straight in its place."""

    def __init__(self, plan: Plan, form: Form, sizes: list[int]) -> None:
        self.targets: dict[int, View] = {}
        self._form = form
        self._devices: dict[tuple[bytes, str], Device] = {}
        for leaf in plan.leaves:
            if leaf.is_numeric and leaf.part and leaf.end - leaf.start == sizes[leaf.part - 1]:
                try:
                    self._place(leaf)
                except Error as error:
                    places.add(error, *leaf.path)
                    places.name(error, plan.root)
                    raise

    def _place(self, leaf: Leaf) -> None:
        if (device := self._device(leaf)).kind != "cpu":
            self.targets[leaf.part] = POOL.allocate((leaf.end,), dtypes.UINT8, device)

    def _device(self, leaf: Leaf) -> Device:
        key = leaf.gpu, leaf.committed
        if key not in self._devices:
            self._devices[key] = self._choose(leaf)
        return self._devices[key]

    def _choose(self, leaf: Leaf) -> Device:
        form = self._form
        if form.device is not None:
            return CPU if form.uploads_itself else DEVICES.resolve(form.device, leaf.gpu)
        if leaf.gpu and form.framework != "numpy" and DEVICES.uuids:
            return DEVICES.resolve(_ANY_GPU, leaf.gpu)
        if leaf.committed == "cpu_pinned" and DEVICES.uuids:
            return Device("cpu_pinned")
        return CPU

    def present(self, view: View, leaf: Leaf) -> Any:
        form, device = self._form, self._device(leaf)
        if leaf.part in self.targets:
            view.device = device
        elif device.kind != "cpu":
            view = moved(view, device)
        view.committed = form.device is not None or leaf.committed == device.kind
        tensor = form.present(view, leaf)
        stays_on_gpu = leaf.gpu and form.device is None and DEVICES.why_none == NO_CUPY
        if form.uploads_itself or (stays_on_gpu and form.framework in frameworks.SELF_SUFFICIENT):
            return frameworks.adapter(form.framework or "").to_gpu(tensor, form.device)
        return tensor

"""Choosing the memory that each tensor of one message arrives in, when it is not plain host."""

from collections.abc import Sequence
from typing import Any

from . import dtypes, frameworks, places
from .device import CPU, Device
from .errors import Error, InvalidArgumentError
from .form import Form
from .gpu.copies import assign, moved
from .gpu.devices import DEVICES, NO_CUPY
from .gpu.pool import POOL
from .memory.copying import copy_all
from .plan import Leaf
from .tree import Path
from .view import View

_ANY_GPU = Device("cuda")


class Placement:
    """The link asks `target` where to put each part. Then every tensor goes through `present`."""

    def __init__(self, leaves: Sequence[Leaf], root: str, form: Form) -> None:
        self.placed: dict[int, Device] = {}  # The parts that are not in a plain host block.
        self._form = form
        self._root = root
        self._own = {leaf.part: leaf for leaf in leaves if leaf.fills_part}
        self._devices: dict[tuple[bytes, str], Device] = {}
        self._into = {} if form.into is None else form.into.by_path
        self.filled: set[int] = set()
        self._sources: dict[Path, View] = {}  # What is still to be copied to each target.
        self._writing = False
        if form.into is not None:
            form.into.check(leaves)
        # Targets that share memory may yet be refused, and then none may have been written.
        self._holds_back = form.into is not None and bool(form.into.contested)
        # Nothing is built on received memory, so a mapping of it can be used again.
        self.only_reads = bool(self._into) and all(
            leaf.path in self._into for leaf in leaves if leaf.part and leaf.is_numeric
        )

    def target(self, part: int, in_memory: bool) -> View | None:
        """Flat bytes for the link to fill. A part `in_memory` can be left where it is instead."""
        if (leaf := self._own.get(part)) is None:
            return None
        if leaf.path in self._into:
            view = self._into[leaf.path][1]
            is_flat = view.array.flags.c_contiguous and view.array.dtype.isnative
            if in_memory or self._holds_back or not is_flat:
                return None
            view.checked()
            self._begin_writing()
            self.filled.add(part)
            target = view.but(view.array.reshape(-1).view(dtypes.UINT8.numpy), dtypes.UINT8)
        else:
            try:
                if (device := self._device(leaf)).kind == "cpu":
                    return None
                target = POOL.allocate((leaf.end,), dtypes.UINT8, device)
            except Error as error:
                places.add(error, *leaf.path)
                places.name(error, self._root)
                raise
        self.placed[part] = target.device
        return target

    def leave_on_gpu(self, part: int, device: Device) -> None:
        """The part is the sender's own memory. `present` copies it if it must be elsewhere."""
        if part not in self._own:
            raise InvalidArgumentError("a part in GPU memory must be one tensor of numbers")
        self.placed[part] = device

    def _begin_writing(self) -> None:
        if self._form.into is not None and not self._writing:
            self._form.into.begin_writing()
            self._writing = True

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

    def present(self, view: View, leaf: Leaf, must_copy: bool = False) -> Any:
        view.device = self.placed.get(leaf.part, view.device)
        if leaf.path in self._into:
            if leaf.part not in self.filled:
                self._sources[leaf.path] = view
            return self._into[leaf.path][0]
        form, device = self._form, self._device(leaf)
        if must_copy or view.device != device:
            view = moved(view, device)
        view.committed = form.device is not None or leaf.committed == device.kind
        view.weak = leaf.weak
        tensor = form.present(view, leaf)
        stays_on_gpu = leaf.gpu and form.device is None and DEVICES.why_none == NO_CUPY
        if form.uploads_itself or (stays_on_gpu and form.framework in frameworks.SELF_SUFFICIENT):
            return frameworks.adapter(form.framework or "").to_gpu(tensor, form.device)
        return tensor

    def finish(self, value: Any) -> Any:
        """Do the writes that are left, and return what the receiver gets for `value`."""
        if (into := self._form.into) is None:
            return value
        into.check_value(value)
        if self._into and self._holds_back:
            for path in into.settle(self._sources):
                del self._sources[path]
        if self._sources:
            self._write()
        return into.finish(value)

    def _write(self) -> None:
        on_host, on_gpu, size = [], [], 0
        for path, source in self._sources.items():
            target = self._into[path][1].checked()
            if source.device.is_cpu and target.device.is_cpu:
                on_host.append((target.array, source.array))
                size += source.array.nbytes
            else:
                on_gpu.append((target, source))
        self._begin_writing()
        for target, source in on_gpu:
            assign(target, source)
        copy_all(on_host, size)

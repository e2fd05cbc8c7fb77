"""Choosing the memory that each tensor of one message arrives in, when it is not plain host."""

from collections.abc import Container, Sequence
from typing import Any

from . import dtypes, frameworks, places
from .device import CPU, Device
from .errors import Error, InvalidArgumentError
from .form import Form
from .gpu.arrivals import Arrivals
from .gpu.copies import allocate_like, assign
from .gpu.devices import DEVICES, NO_CUPY
from .gpu.pool import padded, shaped
from .memory.copying import copy_all
from .plan import Leaf
from .tree import Path
from .view import View

_ANY_GPU = Device("cuda")


class Placement:
    """The link asks `target` where to put each part. Then every tensor goes through `present`."""

    _arrivals: Arrivals | None = None
    lent: Container[int] = ()  # The parts that are in the sender's own GPU memory.

    def __init__(self, leaves: Sequence[Leaf], root: str, form: Form) -> None:
        self.placed: dict[int, Device] = {}  # The parts that are not in a plain host block.
        self._form = form
        self._root = root
        self._leaves = leaves
        self._must_leave: set[int] = set()  # The lent parts that cannot be used where they are.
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

    @property
    def arrivals(self) -> Arrivals:
        if self._arrivals is None:
            total = sum(padded(leaf.end - leaf.start) for leaf in self._leaves)
            self._arrivals = Arrivals(total, self._form.audience)
        return self._arrivals

    def target(self, part: int, in_memory: bool) -> View | None:
        """Flat bytes for the link to fill. A part `in_memory` can be left where it is instead."""
        if (leaf := self._own.get(part)) is None:
            return None
        if leaf.path in self._into and not in_memory and self._fills_directly(leaf):
            view = self._into[leaf.path][1].checked()
            self._begin_writing()
            self.filled.add(part)
            target = view.but(view.array.reshape(-1).view(dtypes.UINT8.numpy), dtypes.UINT8)
        elif in_memory and leaf.path in self._into:
            return None
        else:
            try:
                if (device := self._pooled_device(leaf)) is None:
                    return None
                target = self._allocate(leaf, device)
            except Error as error:
                places.add(error, *leaf.path)
                places.name(error, self._root)
                raise
        self.placed[part] = target.device
        return target

    def _fills_directly(self, leaf: Leaf) -> bool:
        array = self._into[leaf.path][1].array
        return not self._holds_back and array.flags.c_contiguous and array.dtype.isnative

    def _pooled_device(self, leaf: Leaf) -> Device | None:
        """Where a tensor needs memory of the GPU pool, unless it can stay in the sender's."""
        device = self.goal(leaf)
        if leaf.path in self._into:  # What goes from GPU to GPU waits there for its target.
            waits = leaf.gpu and leaf.part and not (device.is_cpu or self._fills_directly(leaf))
            return device if waits else None
        return None if device.kind == "cpu" else device

    def _allocate(self, leaf: Leaf, device: Device) -> View:
        """Flat bytes. The first tensor to ask gets them for all that come the same way."""
        arrivals = self.arrivals
        if not arrivals.has_room_for(id(leaf)):
            way = leaf.gpu, leaf.part in self.lent, leaf.path in self._into
            alike = [
                (id(other), other.end - other.start)
                for other in self._leaves
                if other.is_numeric
                and way == (other.gpu, other.part in self.lent, other.path in self._into)
                and self._pooled_device(other) == device
            ]
            arrivals.allocate(alike, device)
        return arrivals.take(id(leaf))

    def goal(self, leaf: Leaf) -> Device:
        """The device that the receiver will have the tensor on."""
        return self._into[leaf.path][1].device if leaf.path in self._into else self._device(leaf)

    def leaf_of(self, part: int) -> Leaf:
        if part not in self._own:
            raise InvalidArgumentError("a part in GPU memory must be one tensor of numbers")
        return self._own[part]

    def leave_on_gpu(self, part: int, device: Device, may_stay: bool) -> None:
        """The part is the sender's own memory. `present` copies it if it must be elsewhere."""
        self.placed[part] = device
        if not may_stay:
            self._must_leave.add(part)

    def flush(self) -> None:
        """Complete the copies to and from GPUs that have been put off."""
        if self._arrivals is not None:
            self._arrivals.flush()

    def abandon(self) -> None:
        """After an error. Once this returns, nothing writes to the targets."""
        if self._arrivals is not None:
            self._arrivals.uploads.abandon()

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
            if form.framework == "jax":
                return DEVICES.resolve(frameworks.adapter("jax").default_device())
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
        uploads = form.uploads_itself or (
            leaf.gpu
            and form.device is None
            and form.framework in frameworks.SELF_SUFFICIENT
            and DEVICES.why_none == NO_CUPY
        )
        if must_copy or view.device != device or leaf.part in self._must_leave:
            view = self._move(view, leaf, device)
            if uploads or form.framework == "jax":  # These read a tensor when they are given it.
                self.flush()
        view.committed = form.device is not None or leaf.committed == device.kind
        view.weak = leaf.weak
        tensor = form.present(view, leaf)
        if uploads:
            return frameworks.adapter(form.framework or "").to_gpu(tensor, form.device)
        return tensor

    def _move(self, view: View, leaf: Leaf, device: Device) -> View:
        """A copy of `view` on `device`, which may be complete only after `flush`."""
        if device.kind == "cpu":
            target = allocate_like(view, device)
        else:
            target = shaped(self._allocate(leaf, device), view.array.shape, view.dtype)
        if view.device.is_cpu and device.is_cpu:
            assign(target, view)
        else:
            self.arrivals.copies.append((target, view))
        return target

    def finish(self, value: Any) -> Any:
        """Do the writes that are left, and return what the receiver gets for `value`."""
        self.flush()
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
        if on_gpu:
            self.arrivals.copies += on_gpu
            self.flush()
        copy_all(on_host, size)

"""The caller's own tensors, which `into=` asks a result to be written to."""

from collections.abc import Iterable
from typing import Any

from . import places
from .errors import Error, InvalidArgumentError
from .gpu.copies import mark
from .gpu.devices import DEVICES
from .plan import Leaf
from .tensor import view_of
from .tree import Path, map_tensors
from .view import View


class Targets:
    """With `exhaustive`, every tensor that comes must have a target."""

    def __init__(self, into: Any, exhaustive: bool = False) -> None:
        self.by_path: dict[Path, tuple[Any, View]] = {}
        self.partly_written = False
        self._exhaustive = exhaustive
        self._marks: dict[int, tuple[Any, ...]] = {}
        map_tensors(into, self._add, "into")
        if not self.by_path:
            raise InvalidArgumentError("into must be a tensor, or have tensors in it")

    def _add(self, tensor: Any, path: Path) -> None:
        view = view_of(tensor)
        array = view.array
        flags = array.flags
        steps = () if flags.c_contiguous else zip(array.shape, array.strides, strict=True)
        if not (view.dtype.itemsize and flags.writeable) or any(n > 1 and not s for n, s in steps):
            raise InvalidArgumentError("it must be a tensor of numbers that can be written to")
        if (device := view.device.index) is not None:
            DEVICES.resolve(view.device)
            if device not in self._marks:
                self._marks[device] = mark(device)
            view = View(array, view.dtype, view.device, view.ready + self._marks[device])
        self.by_path[path] = tensor, view

    def check(self, leaves: Iterable[Leaf]) -> None:
        """Before the first byte is written."""
        found = {leaf.path: leaf for leaf in leaves if leaf.kind == "tensor"}
        for path, (_, view) in self.by_path.items():
            if (leaf := found.get(path)) is None:
                raise _at(path, "no tensor came for it")
            if (leaf.dtype, leaf.shape) != (view.dtype, view.array.shape):
                ours, theirs = (view.dtype.name, view.array.shape), (leaf.dtype.name, leaf.shape)
                raise _at(path, "it is {} {}, but {} {} came".format(*ours, *theirs))
        if self._exhaustive and len(found) > len(self.by_path):
            path = next(path for path in found if path not in self.by_path)
            raise _at(path, "it has no such tensor: add one, or leave that out with select=")

    def explain(self, error: BaseException) -> None:
        if self.partly_written and isinstance(error, Error):
            error.args = (f"{error}; the tensors of into= are partly written",)
        elif self.partly_written:
            error.add_note("The tensors of into= are partly written.")


def _at(path: Path, fault: str) -> Error:
    error = InvalidArgumentError(fault)
    places.add(error, *path)
    places.name(error, "into")
    return error

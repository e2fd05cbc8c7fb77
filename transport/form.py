"""The form in which a receiver wants its tensors."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from . import frameworks
from .device import Device, DeviceLike
from .errors import InvalidArgumentError, UnsupportedError
from .gpu.devices import DEVICES, NO_CUPY
from .tensor import Tensor
from .view import View

if TYPE_CHECKING:
    from .targets import Targets

FRAMEWORKS = (*frameworks.TYPES, "tensor")


class Named(Protocol):
    @property
    def path(self) -> tuple[str | int, ...]: ...


class _Unnamed:
    path = ()


UNNAMED = _Unnamed()


class Form:
    where: str | None = None  # The code that receives in this form, for live_tensors().
    audience: object = None  # If set, GPU tensors arrive in memory that can be exported to it.

    def __init__(
        self,
        framework: str | None = None,
        device: DeviceLike | None = None,
        into: "Targets | None" = None,
    ) -> None:
        if framework is not None and framework not in FRAMEWORKS:
            raise InvalidArgumentError(f"framework must be one of {FRAMEWORKS}, not {framework!r}")
        if into is not None and into.loads_itself:
            framework, device = "numpy", None
        self.framework = framework
        self.into = into
        if device is None and framework == "cupy":
            device = "cuda"
        self.device = place = None if device is None else Device(device)
        # A host tensor stays the NumPy array that it is decoded as.
        self.is_plain = framework in (None, "numpy")
        # Nothing is wanted on a GPU, so a sender need not start CUDA IPC for it.
        self.on_host = framework == "numpy" if place is None else place.is_cpu
        if into is not None and any(not view.device.is_cpu for _, view in into.by_path.values()):
            self.on_host = False
        # It takes more than wrapping each tensor where it arrives.
        self.places = place is not None or into is not None
        # Without CuPy, some frameworks can still reach a GPU by their own means.
        self.uploads_itself = False
        if place is not None:
            if framework == ("cupy" if place.is_cpu else "numpy"):
                raise InvalidArgumentError(f"{framework} has no tensors on {place}")
            capable = not place.is_cpu and framework in frameworks.SELF_SUFFICIENT
            self.uploads_itself = capable and DEVICES.why_none == NO_CUPY
            if not self.uploads_itself:
                DEVICES.check(place)
        self._wrap = _wrapper(framework)

    def but(
        self, framework: str | None, device: DeviceLike | None, into: "Targets | None" = None
    ) -> "Form":
        """This form, with whatever one call says differently."""
        if framework is None and device is None and into is None:
            return self
        if device is None and self.framework != "cupy":
            device = self.device
        if into is None and device is None and framework in FRAMEWORKS:
            return _plain_form(framework)
        return Form(framework or self.framework, device, into)

    def present(self, view: View, leaf: Named) -> Any:
        tensor = self._wrap(view)
        if self.framework == "tensor" and leaf.path and isinstance(leaf.path[-1], str):
            tensor.name = leaf.path[-1]
        return tensor


_plain_form = functools.cache(Form)


def _by_device(view: View) -> Any:
    return view.array if view.device.index is None else frameworks.adapter("cupy").wrap(view)


@functools.cache
def _wrapper(framework: str | None) -> Callable[[View], Any]:
    if framework is None:
        return _by_device
    if framework == "tensor":
        return Tensor
    try:
        return frameworks.adapter(framework).wrap
    except ImportError as error:
        raise UnsupportedError(f"framework {framework!r} cannot be imported: {error}") from None

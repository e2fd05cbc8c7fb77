"""One adapter for each framework. A framework is imported only once it is in use."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol, cast

from ..device import Device
from ..memo import by_type
from ..view import View
from ..workers import import_shielded
from . import numpy, protocols


class Adapter(Protocol):
    def view(self, tensor: Any) -> View:
        """The values that `tensor` shows, without a copy if they stand in memory as they are."""

    def wrap(self, view: View) -> Any:
        """The framework's tensor on the memory of `view`."""

    # Only those in SELF_SUFFICIENT have these two, which serve when CuPy is not installed.

    def to_host(self, tensor: Any) -> Any: ...

    def to_gpu(self, tensor: Any, device: Device | None) -> Any:
        """With no device, the tensor stays on the host if the framework has no GPU."""

    def default_device(self) -> Device:
        """Only JAX has this: where a tensor from a GPU arrives when no device is named."""


# The adapter's name is the framework's module. These are the types that it takes.
TYPES = {
    "numpy": ("ndarray", "generic"),
    "torch": ("Tensor",),
    "jax": ("Array",),
    "cupy": ("ndarray",),
}
SELF_SUFFICIENT = ("torch", "jax")
_VIEWERS: dict[type, Callable[[Any], View]] = {}


@functools.cache
def adapter(framework: str) -> Adapter:
    if framework == "numpy":  # It is in use everywhere, and must not cost a thread.
        return cast(Adapter, numpy)
    if framework not in sys.modules:  # A framework may set up state for the thread that imports it.
        importlib.import_module(framework)
    return cast(Adapter, import_shielded(f".{framework}", __name__))


def framework_of(candidate: object) -> str | None:
    for framework, names in TYPES.items():
        module = sys.modules.get(framework)
        if any(isinstance(candidate, getattr(module, name, ())) for name in names):
            return framework
    return None


def viewer(candidate: object) -> Callable[[Any], View] | None:
    """What makes a View of this object and any other of its type. None if it is no tensor."""
    if (known := _VIEWERS.get(type(candidate))) is not None:
        return known
    if (framework := framework_of(candidate)) is None:
        return protocols.viewer(candidate)
    return by_type(_VIEWERS, candidate, adapter(framework).view)

"""One adapter for each framework. A framework is imported only once it is in use."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol, cast

from ..view import View
from . import protocols


class Adapter(Protocol):
    def view(self, tensor: Any) -> View:
        """The values that `tensor` shows, without a copy if they stand in memory as they are."""

    def wrap(self, view: View) -> Any:
        """The framework's tensor on the memory of `view`."""


# The adapter's name is the framework's module. These are the types that it takes.
TYPES = {"numpy": ("ndarray", "generic"), "torch": ("Tensor",), "jax": ("Array",)}


@functools.cache
def adapter(framework: str) -> Adapter:
    return cast(Adapter, importlib.import_module(f".{framework}", __name__))


def viewer(candidate: object) -> Callable[[Any], View] | None:
    """What makes a View of this object and any other of its type. None if it is no tensor."""
    for framework, names in TYPES.items():
        module = sys.modules.get(framework)
        if any(isinstance(candidate, getattr(module, name, ())) for name in names):
            return adapter(framework).view
    return protocols.viewer(candidate)

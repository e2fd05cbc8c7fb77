"""The form in which a receiver wants its tensors."""

import functools
from collections.abc import Callable
from typing import Any

from . import frameworks
from .device import Device, DeviceLike
from .errors import InvalidArgumentError, UnsupportedError
from .tensor import Tensor
from .view import View

FRAMEWORKS = (*frameworks.TYPES, "tensor")


class Form:
    __slots__ = ("_wrap", "device", "framework", "is_plain")

    def __init__(self, framework: str | None = None, device: DeviceLike | None = None) -> None:
        if framework is not None and framework not in FRAMEWORKS:
            raise InvalidArgumentError(f"framework must be one of {FRAMEWORKS}, not {framework!r}")
        self.framework = framework
        self.device = None if device is None else Device(device)
        if self.device is not None and self.device != "cpu":
            raise UnsupportedError(f"cannot receive on {self.device}")
        # A host tensor stays the NumPy array that it is decoded as.
        self.is_plain = framework in (None, "numpy")
        self._wrap = _wrapper(framework)

    def but(self, framework: str | None, device: DeviceLike | None) -> "Form":
        """This form, with whatever one call says differently."""
        if framework is None and device is None:
            return self
        return Form(framework or self.framework, self.device if device is None else device)

    def present(self, view: View, path: tuple[str | int, ...]) -> Any:
        tensor = self._wrap(view)
        if self.framework == "tensor" and path and isinstance(path[-1], str):
            tensor.name = path[-1]
        return tensor


@functools.cache
def _wrapper(framework: str | None) -> Callable[[View], Any]:
    if framework == "tensor":
        return Tensor
    try:
        return frameworks.adapter(framework or "numpy").wrap
    except ImportError as error:
        raise UnsupportedError(f"framework {framework!r} cannot be imported: {error}") from None

"""Tensors of any other library, through the protocols that they offer."""

from collections.abc import Callable
from typing import Any

from .. import dlpack
from ..view import View


def viewer(candidate: object) -> Callable[[Any], View] | None:
    if dlpack.is_capsule(candidate):
        return view_capsule
    if hasattr(type(candidate), "__dlpack__"):
        return view_dlpack
    return None


def view_capsule(capsule: object) -> View:
    return View.of(dlpack.consume(capsule))


def view_dlpack(producer: Any) -> View:
    return view_capsule(dlpack.request(producer, None))

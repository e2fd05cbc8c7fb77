"""A handler, and what its signature says about the calls that it takes."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from ..transport import places
from ..transport.errors import InvalidArgumentError
from ..transport.form import Form
from .context import Context
from .gate import Gate


class Method:
    def __init__(self, name: str, function: Callable[..., Any], form: Form, gate: Gate) -> None:
        self.name = name
        self.function = function
        self.form = form
        self.gate = gate
        self.context_name: str | None = None
        self.takes_any = False
        self.inputs: list[str] = []
        self.required: set[str] = set()
        for parameter in inspect.signature(function).parameters.values():
            self._add(parameter)
        self._known = set(self.inputs)

    def _add(self, parameter: inspect.Parameter) -> None:
        required = parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            self.takes_any = True
        elif parameter.kind is parameter.POSITIONAL_ONLY and required:
            raise InvalidArgumentError(
                f"{self.name} has the positional-only parameter {parameter.name}, "
                "but inputs arrive by name"
            )
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            pass
        elif Context in _annotated(self.function, parameter):
            self.context_name = parameter.name
        else:
            self.inputs.append(parameter.name)
            if required:
                self.required.add(parameter.name)

    def check(self, inputs: Mapping[Any, Any]) -> None:
        """Refuse wrong names before the handler is entered, so that the fault is the caller's."""
        if inputs.keys() == self.required:
            return
        for name in inputs:
            fits = name in self._known or (self.takes_any and name != self.context_name)
            if not (fits and isinstance(name, str)):
                raise self._misfit(f"takes no input {places.quote(name)}")
        if missing := self.required - inputs.keys():
            raise self._misfit(f"needs the input {places.quote(min(missing))}")

    def _misfit(self, fault: str) -> InvalidArgumentError:
        names = ", ".join(self.inputs + ["any other name"] * self.takes_any) or "none"
        return InvalidArgumentError(f"{self.name} {fault} (its inputs: {names})")

    def describe(self) -> dict[str, Any]:
        return {
            "doc": inspect.getdoc(self.function) or "",
            "inputs": {name: {"required": name in self.required} for name in self.inputs},
            "any_inputs": self.takes_any,
            "framework": self.form.framework,
            "device": self.form.device and str(self.form.device),
            "concurrency": self.gate.concurrency,
            "max_queue": self.gate.max_queue,
        }


def _annotated(function: Callable[..., Any], parameter: inspect.Parameter) -> tuple[Any, ...]:
    """The classes in a parameter's annotation, which may be a string, a union or a generic."""
    target = inspect.unwrap(getattr(function, "func", function))
    names = getattr(target if inspect.isroutine(target) else target.__call__, "__globals__", {})
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        hint = typing.get_type_hints(holder, names)["hint"]
    except Exception:  # A name that only a type checker imports, or not a type at all.
        last = str(parameter.annotation).strip("'\"").split(".")
        return (Context,) if last[-1] == "Context" and last[0] in ("tw", "tensorwire") else ()
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return typing.get_args(hint)
    return (typing.get_origin(hint) or hint,)

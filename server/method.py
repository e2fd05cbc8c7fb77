"""A handler, and what its signature says about the calls that it takes."""

import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypedDict

from ..protos import tensorwire_pb2 as pb
from ..transport import builtin, places
from ..transport.device import DeviceLike
from ..transport.errors import InvalidArgumentError
from ..transport.form import Form
from . import declared
from .context import Context
from .gate import Gate
from .stream import Stream

_UNRESOLVED = re.compile(r"['\"]?(?:Optional\[)?(?:tw\.|tensorwire\.)?(\w+)\b(?!\.)")
_CALL_KINDS = {
    "call": (pb.CALL_KIND_UNSPECIFIED, pb.CALL_KIND_STREAM),
    "stream": (pb.CALL_KIND_STREAM,),
    "duplex": (pb.CALL_KIND_DUPLEX,),
}


_MAX_QUEUE = 1024


class MethodOptions(TypedDict, total=False):
    name: str
    framework: str | None
    device: DeviceLike | None
    concurrency: int
    """How many calls may run at once. The default is 1: models are seldom thread-safe."""
    max_queue: int
    """How many calls may wait. One more is refused at once."""
    inputs: declared.Declarations | None
    """The dtype and shape that inputs must have, such as {"x": ("float32", [-1, 3])}."""
    outputs: declared.Declarations | None
    """The same, for the keys of the result."""


class Method:
    def __init__(self, name: str, function: Callable[..., Any], form: Form, gate: Gate) -> None:
        self.name = name
        self.function = function
        self.form = form
        self.gate = gate
        self.context_name: str | None = None
        self.stream_name: str | None = None
        self.takes_any = False
        self.inputs: list[str] = []
        self.required: set[str] = set()
        self.input_specs: dict[str, declared.Spec] = {}
        self.output_specs: dict[str, declared.Spec] = {}
        # A caller must not override what a partial has bound.
        self._bound = set(function.keywords) if isinstance(function, partial) else set()
        for parameter in _signature(function).parameters.values():
            if parameter.name not in self._bound:
                self._add(parameter)
        self._known = set(self.inputs)
        code = _code(function)
        yields = inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)
        # How a client calls it. A method with one result is also a stream of one item.
        self.verb = "duplex" if self.stream_name else "stream" if yields else "call"
        self.call_kinds = _CALL_KINDS[self.verb]

    @classmethod
    def from_options(cls, function: Callable[..., Any], options: MethodOptions) -> "Method":
        name = options.get("name") or getattr(function, "__name__", None)
        if not callable(function) or not isinstance(name, str) or name.startswith(builtin.PREFIX):
            raise InvalidArgumentError(
                f"a method needs a function, and a name that does not start with {builtin.PREFIX!r}"
            )
        concurrency, max_queue = options.get("concurrency", 1), options.get("max_queue", _MAX_QUEUE)
        counts = isinstance(concurrency, int) and isinstance(max_queue, int)
        if not (counts and concurrency >= 1 and max_queue >= 0):
            raise InvalidArgumentError("concurrency must be 1 or more, and max_queue 0 or more")
        form = Form(options.get("framework"), options.get("device"))
        method = cls(name, function, form, Gate(concurrency, max_queue))
        method._declare(options)
        return method

    def _declare(self, options: MethodOptions) -> None:
        self.input_specs = declared.parse(options.get("inputs"), "inputs")
        self.output_specs = declared.parse(options.get("outputs"), "outputs")
        self._check_names(self.input_specs)
        for name in self.input_specs:
            if name not in self._known:  # It goes to **inputs, which has no default for it.
                self.inputs.append(name)
                self.required.add(name)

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
        elif Context in (hints := _annotated(self.function, parameter)):
            self.context_name = parameter.name
        elif Stream in hints:
            self.stream_name = parameter.name
        else:
            self.inputs.append(parameter.name)
            if required:
                self.required.add(parameter.name)

    def check(self, inputs: Mapping[Any, Any]) -> None:
        """Refuse wrong inputs before the handler is entered, so that the fault is the caller's."""
        if inputs.keys() != self.required:
            self._check_names(inputs)
            if missing := self.required - inputs.keys():
                raise self._misfit(f"needs the input {places.quote(min(missing))}")
        if self.input_specs:
            declared.check(self.input_specs, inputs, "inputs")

    def _check_names(self, inputs: Mapping[Any, Any]) -> None:
        for name in inputs:
            reserved = name in (self.context_name, self.stream_name, *self._bound)
            fits = name in self._known or (self.takes_any and not reserved)
            if not (fits and isinstance(name, str)):
                raise self._misfit(f"takes no input {places.quote(name)}")

    def _misfit(self, fault: str) -> InvalidArgumentError:
        names = ", ".join(self.inputs + ["any other name"] * self.takes_any) or "none"
        return InvalidArgumentError(f"{self.name} {fault} (its inputs: {names})")

    def describe(self) -> dict[str, Any]:
        inputs = {name: {"required": name in self.required} for name in self.inputs}
        for name, spec in self.input_specs.items():
            inputs[name] |= spec.describe()
        return {
            "doc": inspect.getdoc(self.function) or "",
            "kind": self.verb,
            "inputs": inputs,
            "any_inputs": self.takes_any,
            "outputs": {name: spec.describe() for name, spec in self.output_specs.items()},
            "framework": self.form.framework,
            "device": self.form.device and str(self.form.device),
            "concurrency": self.gate.concurrency,
            "max_queue": self.gate.max_queue,
        }


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # There it would evaluate annotations, and some cannot be.
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _code(function: Callable[..., Any]) -> Any:
    """The function inside partials, decorators and callable objects."""
    target = inspect.unwrap(function.func if isinstance(function, partial) else function)
    return target if inspect.isroutine(target) else target.__call__


def _annotated(function: Callable[..., Any], parameter: inspect.Parameter) -> tuple[Any, ...]:
    """The classes in a parameter's annotation, which may be a string, a union or a generic."""
    names = getattr(_code(function), "__globals__", {})
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        hint = typing.get_type_hints(holder, names)["hint"]
    except Exception:  # A name that only a type checker imports, or not a type at all.
        hint = parameter.annotation
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return tuple(map(_class_of, typing.get_args(hint) if is_union else [hint]))


def _class_of(hint: Any) -> Any:
    text = hint.__forward_arg__ if isinstance(hint, typing.ForwardRef) else hint
    if not isinstance(text, str):
        return typing.get_origin(hint) or hint
    ours = _UNRESOLVED.match(text)
    return ours and {"Context": Context, "Stream": Stream}.get(ours[1])

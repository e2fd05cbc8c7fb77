"""The caller's own tensors, which `into=` asks a result to be written to."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import frameworks, places, state_dicts
from .errors import Error, InvalidArgumentError
from .gpu.devices import DEVICES
from .gpu.events import mark
from .overlap import Overlaps
from .plan import Leaf
from .tensor import view_of
from .tree import Path, map_tensors
from .view import View
from .workers import import_shielded

if TYPE_CHECKING:
    from .frameworks.torch_module import ModuleTarget

_NAMES_SHOWN = 3
_COMPILED = "_orig_mod"  # torch.compile puts this before the names of the module that it wraps.


class Targets:
    """With `exhaustive`, every tensor that comes must have a target, and `into` may be a module.

    `partial` says that only some of the value was asked for, so a module may have more.

    For each message come `check`, `settle` and `finish`, and `begin_writing` before any write.
    """

    def __init__(self, into: Any, exhaustive: bool = False, partial: bool = False) -> None:
        self.partly_written = False
        # The groups of targets whose bytes must be compared before anything is written.
        self.contested: list[list[Path]] = []
        self._exhaustive = exhaustive
        self._marks: dict[int, tuple[Any, ...]] = {}
        self._targets: dict[Path, tuple[Any, View]] = {}
        self._twins: dict[Path, Path] = {}
        self._module: ModuleTarget | None = None
        if exhaustive and _is_module(into):
            self._module = _module_target()(into)
            into = self._module.tensors
        self._partial = partial and self._module is not None
        # The value arrives as NumPy arrays, and the module then loads them itself.
        self.loads_itself = self._module is not None and not self._module.in_place
        map_tensors(into, self._add, "into", check=None if self._module else _check_container)
        if not self._targets and self._module is None:
            raise InvalidArgumentError("into must be a tensor, or have tensors in it")
        self.by_path = {} if self.loads_itself else self._targets
        self._find_overlaps()

    def _add(self, tensor: Any, path: Path) -> None:
        view = view_of(tensor)
        if not self.loads_itself:
            array = view.array
            flags = array.flags
            steps = () if flags.c_contiguous else zip(array.shape, array.strides, strict=True)
            is_broadcast = steps and any(n > 1 and not step for n, step in steps)
            if is_broadcast:
                raise InvalidArgumentError(
                    "it is expanded or broadcast, so its elements share memory: use a copy of it"
                )
            if not view.dtype.itemsize:
                raise InvalidArgumentError("it holds strings, and only numbers can be written")
            if not flags.writeable:
                raise InvalidArgumentError(
                    "it cannot be written to: it is read-only, a JAX array, or a conjugated or "
                    "negated view"
                )
            if (device := view.device.index) is not None:
                DEVICES.resolve(view.device)
                if device not in self._marks:
                    self._marks[device] = mark(device)
                view = view.but(array, view.dtype)
                view.ready += self._marks[device]
        self._targets[path] = tensor, view

    def _find_overlaps(self) -> None:
        self._overlaps = Overlaps.among({path: view for path, (_, view) in self._targets.items()})

    def _refresh(self) -> None:
        """A tensor may have been given other memory since the call began, or the last item came."""
        stale = [
            (path, tensor)
            for path, (tensor, view) in self._targets.items()
            if view.origin is not None and not view.origin.is_current()
        ]
        for path, tensor in stale:
            map_tensors(tensor, self._add, "into", path)
        if stale:
            self._find_overlaps()

    def check(self, leaves: Iterable[Leaf]) -> None:
        """Raises unless the names, shapes and dtypes fit. Nothing has been written yet."""
        self._refresh()
        module = self._module
        found = {leaf.path: leaf for leaf in leaves if leaf.kind == "tensor"}
        if module is not None and module.extra_state:
            extra = {(name,) for name in module.extra_state}
            found = {path: leaf for path, leaf in found.items() if path[:1] not in extra}
        lenient = module is not None and module.has_own_code
        self._twins = self._overlaps.twins(found)
        matched = 0
        for path, (_, view) in self._targets.items():
            if (leaf := found.get(path)) is None:
                if lenient or self._partial or path in self._twins:
                    continue
                if module is not None and module.may_lack(str(path[0])):
                    continue
                raise _at(path, "no tensor came for it" + self._show_names(found))
            matched += 1
            if leaf.dtype is not view.dtype or leaf.shape != view.array.shape:
                if lenient and leaf.dtype is view.dtype:
                    del found[path]  # The module may resize it, so its memory says nothing.
                    continue
                ours, theirs = (view.dtype.name, view.array.shape), (leaf.dtype.name, leaf.shape)
                raise _at(path, "it is {} {}, but {} {} came".format(*ours, *theirs))
        if self._exhaustive and not lenient and len(found) > matched:
            first, *others = [path for path in found if path not in self._targets]
            likewise = f", nor {_spell('into', others)}" if others else ""
            remedy = "add what it lacks, or name only the tensors that it has in select="
            raise _at(first, f"it has no such tensor{likewise}: {remedy}")
        self.contested = self._overlaps.contested(found)

    def _show_names(self, came: Iterable[Path]) -> str:
        """The end of a message, with the names that came and that no target has."""
        if not (spare := [path for path in came if path not in self._targets]):
            return ""
        text = f". What came has {_spell('value', spare)}, which into lacks"
        theirs, ours = (any(_COMPILED in str(p) for p in ps) for ps in (spare, self._targets))
        if theirs != ours:
            text += f". torch.compile adds {_COMPILED} to names: use the module that it was given"
        return text

    def settle(self, sources: Mapping[Path, View]) -> set[Path]:
        """Raises if shared memory would get different bytes. Gives targets that need no write."""
        repeats = set()
        for group in self.contested:
            if paths := self._overlaps.conflict(group, sources):
                fault = "they share memory" if len(paths) > 1 else "its elements share memory"
                raise InvalidArgumentError(
                    f"{_spell('into', paths)}: {fault}, but different values came for them"
                )
            repeats |= {p for p, first in self._overlaps.distinct(group).items() if p != first}
        return repeats

    def begin_writing(self) -> None:
        """Every framework learns of the change first, so that it also knows of half a write."""
        for _, view in self.by_path.values():
            if view.origin is not None:
                view.origin.before_write()
        self.partly_written = True

    def check_value(self, value: Any) -> None:
        """A module also refuses plain values that it has no place for, which no leaf shows."""
        if (module := self._module) is None:
            return
        if not isinstance(value, dict):
            raise InvalidArgumentError("into: a module needs a value that is a mapping of names")
        if module.has_own_code:
            return
        extra_state = set(module.extra_state)
        for name in value:
            if name not in module.tensors and name not in extra_state:
                raise _at((name,), "the module has no place for it: leave it out with select=")
        for name in () if self._partial else module.extra_state:
            if name not in value:
                raise _at((name,), "no extra state came for it")

    def finish(self, value: Any) -> Any:
        """What the caller gets for `value`, once every target in `by_path` has been written."""
        if self._module is not None and self.loads_itself:
            value = self._load(self._module, value)
        self.partly_written = False
        return value

    def _load(self, module: "ModuleTarget", value: dict[Any, Any]) -> Any:
        self.settle({path: view_of(value[path[0]]) for group in self.contested for path in group})
        state = module.convert(value)
        for path, twin in self._twins.items():
            ours, theirs = self._targets[path][1].array, self._targets[twin][1].array
            if (ours.shape, ours.strides) == (theirs.shape, theirs.strides):
                state.setdefault(path[0], state[twin[0]])
        self.begin_writing()
        try:
            module.load(state, self._partial)
        except Error as error:
            came = [(name,) for name in value if name not in module.extra_state]
            error.args = (str(error).rstrip(".") + self._show_names(came),)
            raise
        return state

    def explain(self, error: BaseException) -> None:
        if self.partly_written and isinstance(error, Error):
            error.args = (f"{error}; the tensors of into= are partly written",)
        elif self.partly_written:
            error.add_note("The tensors of into= are partly written.")


@functools.cache
def _module_target() -> "type[ModuleTarget]":
    kind: type[ModuleTarget] = import_shielded(".frameworks.torch_module", __package__).ModuleTarget
    return kind


def _is_module(candidate: object) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _check_container(node: Any) -> None:
    """Refuses what looks like a target but could not be written, and so would be left stale."""
    if _is_module(node):
        raise InvalidArgumentError(
            "a module can only be the whole of into=, and only for get: use its state_dict()"
        )
    if isinstance(node, Mapping) and (names := state_dicts.extra_state_names(node)):
        of_torch = any(frameworks.framework_of(item) == "torch" for item in node.values())
        if of_torch or state_dicts.metadata_of(node):
            error = InvalidArgumentError(
                "a module's extra state cannot be written in place: use get(key, into=model)"
            )
            places.add(error, names[0])
            raise error


def _spell(root: str, paths: Sequence[Path]) -> str:
    names = [places.spell(root, path) for path in paths[:_NAMES_SHOWN]]
    if len(paths) > _NAMES_SHOWN:
        names.append(f"{len(paths) - _NAMES_SHOWN} more")
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _at(path: Path, fault: str) -> Error:
    error = InvalidArgumentError(fault)
    places.add(error, *path)
    places.name(error, "into")
    return error

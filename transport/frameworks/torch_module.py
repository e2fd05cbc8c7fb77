"""A torch module as the target of `get`, with the meaning of its `load_state_dict`.

For most modules that only copies each tensor to the one of the same name, so their tensors are
targets like any others. A module with code of its own for saving or loading gets the whole value
first, and its `load_state_dict` is then really called.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .. import state_dicts
from ..errors import InvalidArgumentError
from ..tree import Path, map_tensors
from . import numpy as numpy_adapter
from .torch import wrap

_Module = torch.nn.Module
_METHODS = frozenset(name for name in dir(_Module) if "state_dict" in name)
# The norm layers override loading only to accept checkpoints from before torch 0.4.1.
_STANDARD = _Module, torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d


def _find_hook_tables() -> list[str]:
    """The attributes in which a module keeps its hooks for state dicts.

    torch has no way to list hooks, so some are registered on a blank module, to see where they go.
    """
    blank = _Module()
    for name in _METHODS:
        if name.startswith("register_"):
            getattr(blank, name)(lambda *arguments: None)
    return [name for name, value in vars(blank).items() if isinstance(value, dict) and value]


_HOOK_TABLES = _find_hook_tables()


@functools.lru_cache(1024)
def _overrides_loading(kind: type) -> bool:
    return any(
        all(getattr(kind, name) is not getattr(standard, name) for standard in _STANDARD)
        for name in _METHODS
    )


def _has_own_code(module: Any) -> bool:
    fields = vars(module)
    return (
        any(map(fields.get, _HOOK_TABLES))
        or _overrides_loading(module.__class__)
        or not fields.keys().isdisjoint(_METHODS)
    )


class ModuleTarget:
    """`tensors` are those that a state dict is loaded into, without any in extra state."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._state = state = module.state_dict(keep_vars=True)
        # Code of its own may take other names and shapes than those that it saves.
        self.has_own_code = not _HOOK_TABLES or any(map(_has_own_code, module.modules()))
        self.extra_state = state_dicts.extra_state_names(state)
        self.in_place = not (self.has_own_code or self.extra_state)
        self.tensors: dict[str, Any] = state if self.in_place else self._live_tensors()

    def _live_tensors(self) -> dict[str, Any]:
        """The state dict may have copies, which would not show what is tied or has no memory."""
        live = dict(self._module.named_parameters(remove_duplicate=False))
        live.update(self._module.named_buffers(remove_duplicate=False))
        tensors = {}
        for name, saved in self._state.items():
            is_loaded = isinstance(saved, torch.Tensor) and not torch.nn.parameter.is_lazy(saved)
            if is_loaded and name not in self.extra_state:
                own = live.get(name, saved)
                tensors[name] = (
                    own if (own.dtype, own.shape) == (saved.dtype, saved.shape) else saved
                )
        return tensors

    def may_lack(self, name: str) -> bool:
        """A norm layer keeps its count of batches if a checkpoint has none."""
        owner, _, field = name.rpartition(".")
        return field == "num_batches_tracked" and hasattr(
            self._module.get_submodule(owner), "track_running_stats"
        )

    def convert(self, value: Mapping[str, Any]) -> dict[str, Any]:
        """`value` has NumPy arrays. They become torch tensors, or what extra state has now."""
        present: dict[Path, Any] = {}
        extra_state = {name: self._state[name] for name in self.extra_state}
        map_tensors(extra_state, lambda tensor, path: present.setdefault(path, tensor), "into")

        def change(array: Any, path: Path) -> Any:
            like = present.get(path)
            if array.dtype == object or isinstance(like, np.ndarray):
                return array
            if isinstance(like, np.generic):
                return array[()]
            tensor = wrap(numpy_adapter.view(array))
            return tensor.to(like.device) if isinstance(like, torch.Tensor) else tensor

        converted: dict[str, Any] = map_tensors(value, change, "value")
        return converted

    def load(self, state: Mapping[str, Any], partial: bool) -> None:
        """With `partial`, the module keeps whatever `state` has nothing for."""
        unchecked = {
            tensor.untyped_storage().data_ptr()
            for name, tensor in state.items()
            if isinstance(tensor, torch.Tensor) and name not in self._state
        }
        try:
            with _NoCasts(unchecked) if unchecked else contextlib.nullcontext():
                outcome = self._module.load_state_dict(state, strict=not partial)
        except RuntimeError as error:
            raise InvalidArgumentError(f"into: {str(error).strip()}") from error
        if unexpected := getattr(outcome, "unexpected_keys", None):
            raise InvalidArgumentError(f"into: the module has no place for {unexpected}")


class _NoCasts(TorchFunctionMode):  # type: ignore[misc]
    """Refuses to cast the tensors with these storages, when a hook finds a place for them.

    Their names are not the module's, so their dtypes could not be checked beforehand.
    """

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.Tensor.copy_ and len(arguments) > 1:
            target, source = arguments[:2]
            is_cast = isinstance(source, torch.Tensor) and source.dtype != target.dtype
            if is_cast and source.untyped_storage().data_ptr() in self._storages:
                raise RuntimeError(f"it is {target.dtype}, but {source.dtype} came")
        return function(*arguments, **(keywords or {}))

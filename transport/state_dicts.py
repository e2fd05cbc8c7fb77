"""What a torch state dict has beside its tensors. Nothing here needs torch.

It has the version of each submodule in an attribute, which `load_state_dict` reads to decide
whether the values need converting. That attribute travels with the mapping, as JSON.
"""

import json
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from .errors import InvalidArgumentError

_ATTRIBUTE = "_metadata"
_EXTRA_STATE = "_extra_state"  # The last part of the name of what get_extra_state() gave.


def extra_state_names(names: Iterable[Any]) -> list[str]:
    return [
        name
        for name in names
        if type(name) is str
        and name.endswith(_EXTRA_STATE)
        and name.rpartition(".")[2] == _EXTRA_STATE
    ]


def metadata_of(mapping: Mapping[Any, Any]) -> dict[str, Any] | None:
    metadata = getattr(mapping, _ATTRIBUTE, None) if isinstance(mapping, OrderedDict) else None
    return metadata if isinstance(metadata, dict) else None


def to_json(mapping: Mapping[Any, Any]) -> str:
    """The metadata of a mapping. Empty if it has none."""
    if (metadata := metadata_of(mapping)) is None:
        return ""
    try:
        return json.dumps(metadata, separators=(",", ":"))
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"its {_ATTRIBUTE} is not JSON ({error}): send dict() of it to leave that out"
        ) from None


def from_json(items: Iterable[tuple[Any, Any]], text: str) -> dict[Any, Any]:
    """A state dict of `items`, with the metadata that a peer has written."""
    try:
        metadata = json.loads(text)
    except (RecursionError, ValueError):
        metadata = None
    if not isinstance(metadata, dict):
        raise InvalidArgumentError("the metadata of a state dict is not a JSON object")
    return _state_dict(items, metadata)


def like(original: Mapping[Any, Any], items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A mapping of `items`, with any metadata that `original` has."""
    if (metadata := metadata_of(original)) is None:
        return dict(items)
    # load_state_dict writes to the entry of each submodule, so the two must not share those.
    copy = {name: dict(entry) if type(entry) is dict else entry for name, entry in metadata.items()}
    return _state_dict(items, copy)


def _state_dict(items: Iterable[tuple[Any, Any]], metadata: dict[str, Any]) -> dict[Any, Any]:
    mapping = OrderedDict(items)
    setattr(mapping, _ATTRIBUTE, metadata)
    return mapping

"""A value on the screen: names, dtypes, shapes and the first few elements."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .exits import Failure
from .terminal import table

_ELEMENTS = 4
_PLAIN_ELEMENTS = 16
_BYTES = 40
_NAME = 1024
_BITS = 2048  # Python refuses to print integers that are much longer.


def leaves(value: Any, name: str | None = None) -> Iterator[tuple[str, Any]]:
    """The parts of a value, under dotted names. A list of one plain type is one part."""
    parts: Any = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if len(kinds) > 1 or not kinds <= {bool, int, float, str, bytes}:
            parts = enumerate(value)
    for key, part in parts:
        if name and len(name) > _NAME:  # It would be repeated for every part under it.
            raise Failure(f"the name {name[:40]!r}... is over the limit of {_NAME:,} characters")
        yield from leaves(part, str(key) if name is None else f"{name}.{key}")
    if not parts:
        yield "result" if name is None else name, value


def shape_text(shape: Sequence[int]) -> str:
    return str(list(shape))


def show(value: Any, name: str | None = None) -> None:
    table((key or '""', *_summary(leaf)) for key, leaf in leaves(value, name))


def _summary(leaf: Any) -> tuple[str, str]:
    if isinstance(leaf, np.ndarray):
        first = leaf.ravel()[:_ELEMENTS].tolist()
        texts = [f"{x:.4g}" if isinstance(x, float | complex) else _plain(x) for x in first]
        kind = type(first[0]).__name__ if leaf.dtype == object and first else leaf.dtype.name
        return f"{kind} {shape_text(leaf.shape)}", _listed(texts, leaf.size)
    if isinstance(leaf, list | tuple):
        texts = [_plain(item) for item in leaf[:_PLAIN_ELEMENTS]]
        return f"{type(leaf).__name__} [{len(leaf)}]", _listed(texts, len(leaf))
    return type(leaf).__name__, _plain(leaf)


def _listed(texts: list[str], count: int) -> str:
    return " ".join(texts + ["..."] * (count > len(texts)))


def _plain(item: Any) -> str:
    if isinstance(item, bytes) and len(item) > _BYTES:
        return f"{item[:_BYTES]!r}... ({len(item):,} bytes)"
    if isinstance(item, int) and item.bit_length() > _BITS:
        return f"({item.bit_length():,} bits)"
    return repr(item)

"""Naming the place of a fault in a value, such as inputs["obs"][2].

The place is put together while the error unwinds, so a value without faults pays nothing.
"""

import json

from .errors import Error


def quote(key: object) -> str:
    """A key or a name for a message: short, and safe to print."""
    if not isinstance(key, str):
        return str(key) if not isinstance(key, int) or key.bit_length() < 256 else "..."
    short = key if len(key) <= 200 else key[:200] + "..."
    return json.dumps(short, ensure_ascii=not short.isprintable())


def add(error: Error, *keys: object) -> None:
    """Record that the fault lies under these keys, outermost first."""
    vars(error)["_place"] = keys + vars(error).get("_place", ())


def name(error: Error, root: str) -> None:
    error.args = (f"{spell(root, vars(error).pop('_place', ()))}: {error}",)


def spell(root: str, keys: tuple[object, ...]) -> str:
    return root + "".join(f"[{quote(key)}]" for key in keys)

"""Keyword arguments that a TypedDict declares, which Python itself would let pass misspelled."""

from collections.abc import Mapping
from typing import Any


def check_keywords(given: Mapping[str, object], declared: Any) -> None:
    if unknown := given.keys() - declared.__optional_keys__:
        known = ", ".join(sorted(declared.__optional_keys__))
        raise TypeError(f"unexpected keyword argument {min(unknown)!r} (there are: {known})")

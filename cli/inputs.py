"""Values as they are typed on a command line."""

import json
import os
from pathlib import Path
from typing import Any

from .exits import Failure
from .reading import PICKLE_SUFFIXES, SUFFIXES, read

_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def parse_value(text: str) -> Any:
    """A file's tensors, or else JSON, or else the text itself."""
    name, path = text.strip().lower(), Path(os.path.expanduser(text.strip()))
    if name.endswith(SUFFIXES) or (name.endswith(PICKLE_SUFFIXES) and os.path.isfile(path)):
        source = read(path)
        tensors = dict(source.tensors)
        return tensors if source.named else tensors.popitem()[1]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_WORDS.get(text, text)


def parse_inputs(arguments: list[str]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if equals and name.strip() and not os.path.isfile(argument):
            found = {name.strip(): parse_value(text)}
        elif not isinstance(found := parse_value(argument), dict):
            raise Failure(f"{argument!r} needs the name of an input: write NAME={argument}")
        if twice := found.keys() & inputs.keys():
            raise Failure(f"the input {min(twice)!r} is given twice")
        inputs |= found
    return inputs

"""Values that are mostly Python objects. Each maker gives those that the calls carry in turn."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np


def _words(count: int) -> list[str]:
    numbers = random.Random(0)
    return [f"item-{numbers.getrandbits(numbers.randint(8, 64)):x}" for _ in range(count)]


def _tokens() -> list[Any]:
    """Token ids, in lists of changing length."""
    numbers = random.Random(0)
    return [numbers.choices(range(50_000), k=numbers.randint(200, 800)) for _ in range(307)]


def _records() -> list[Any]:
    """What a detector returns: 50 to 150 boxes."""
    numbers, labels = random.Random(0), _words(80)

    def box() -> dict[str, Any]:
        corners = [numbers.random() for _ in range(4)]
        return {"label": numbers.choice(labels), "score": numbers.random(), "box": corners}

    return [[box() for _ in range(numbers.randint(50, 150))] for _ in range(307)]


def _nested() -> list[Any]:
    """30 levels, each with a small tensor and a changing number."""
    values = []
    for step in range(307):
        value = None
        for level in range(30):
            value = {"state": np.full(8, level, np.float32), "step": step, "inner": value}
        values.append([value, step])
    return values


OBJECTS: dict[str, Callable[[], list[Any]]] = {
    "tokens": _tokens,
    "records": _records,
    "nested": _nested,
    "strings": lambda: [np.array(_words(1_000_000), object)],
    "string-list": lambda: [_words(1_000_000)],
}

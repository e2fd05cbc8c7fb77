"""Waiting for a server that is starting."""

import time
from collections.abc import Callable
from typing import TypeVar

from ..transport.deadline import CURRENT
from ..transport.errors import UnavailableError

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


def patiently(attempt: Callable[[], T], wait: float | None) -> T:
    """Tries again while the server is unavailable, for up to `wait` seconds."""
    patience, pause = CURRENT.get().within(wait or 0), _FIRST_PAUSE
    while True:
        try:
            return attempt()
        except UnavailableError:
            if patience.is_over():
                raise
        time.sleep(min(pause, patience.remaining() or pause))
        pause = min(2 * pause, _LONGEST_PAUSE)

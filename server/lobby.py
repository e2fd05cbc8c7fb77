"""Where strangers wait until they have said who they are, or what they want."""

import contextlib
import threading
from collections.abc import Callable
from time import monotonic

from ..transport.links import handshake
from ..transport.steward import STEWARD, Chore


class Lobby(Chore):
    """Each has a thread, so they may be only so many, and stay only so long.

    When it is full the oldest must go: turning the newest away would let idlers shut the door.
    """

    def __init__(self, places: int) -> None:
        STEWARD.start()
        self._places = places
        self._guests: dict[object, tuple[float, Callable[[], object]]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._guests)

    def enter(self, guest: object, expel: Callable[[], object]) -> None:
        with self._lock:
            if len(self._guests) >= self._places:
                self._expel(next(iter(self._guests)))
            self._guests[guest] = monotonic() + handshake.SECONDS, expel
        self.enlist()

    def leave(self, guest: object) -> None:
        with self._lock:
            self._guests.pop(guest, None)

    def tend(self, now: float) -> bool:
        with self._lock:
            for guest in [guest for guest, (due, _) in self._guests.items() if due <= now]:
                self._expel(guest)
            return bool(self._guests)

    def _expel(self, guest: object) -> None:
        with contextlib.suppress(OSError):
            self._guests.pop(guest)[1]()

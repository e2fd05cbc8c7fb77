"""Handing messages to the thread that grpcio sends them from."""

import threading
from collections import deque
from collections.abc import Iterator

from .deadline import Deadline

_QUEUED_MESSAGES = 2


class Outbox:
    """Iterating ends at a message that is None, or once this is closed."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages: deque[bytes | None] = deque()
        self._closed = False

    def put(self, data: bytes | None, deadline: Deadline) -> bool:
        with self._changed:
            while len(self._messages) >= _QUEUED_MESSAGES and not self._closed:
                self._changed.wait(deadline.check())
            if not self._closed:
                self._messages.append(data)
                self._changed.notify_all()
            return not self._closed

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._messages.clear()
            self._changed.notify_all()

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._get, None)

    def _get(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._messages or self._closed)
            self._changed.notify_all()
            return self._messages.popleft() if self._messages else None

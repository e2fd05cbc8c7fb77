"""Handing messages to the thread that grpcio sends them from."""

from collections import deque
from collections.abc import Iterator

from .deadline import Deadline
from .tasks import Waiters

_QUEUED_MESSAGES = 2


class Outbox:
    """One thread iterates. That ends at a message that is None, or once this is closed."""

    def __init__(self) -> None:
        self._changed = Waiters()
        self._messages: deque[bytes | None] = deque()
        self._closed = False

    def put(self, data: bytes | None, deadline: Deadline) -> bool:
        while not self._has_room():
            self._changed.wait(self._has_room, deadline.check())
        if self._closed:
            return False
        self._messages.append(data)
        self._changed.notify_all()
        return True

    def _has_room(self) -> bool:
        return len(self._messages) < _QUEUED_MESSAGES or self._closed

    def close(self) -> None:
        self._closed = True
        self._messages.clear()
        self._changed.notify_all()

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._get, None)

    def _get(self) -> bytes | None:
        while not self._closed:
            try:
                data = self._messages.popleft()
            except IndexError:
                self._changed.wait(lambda: self._messages or self._closed, None)
            else:
                self._changed.notify_all()
                return data
        return None

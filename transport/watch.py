"""Following the versions of a key, through a client or inside the server.

A watch asks the store for a change only when its reader wants one. So nothing waits in a buffer,
and what the reader gets is the newest at that moment.
"""

from typing import Self

from .builtin import Change
from .deadline import CURRENT, NEVER, Deadline
from .errors import CancelledError, DeadlineExceededError, of_call
from .latest import NOTHING_SEEN

Found = tuple[int, Change] | None  # A change with its stamp, if one came in time.


class BaseWatch:
    """What blocking and asyncio watches share."""

    def __init__(self, key: str, timeout: float | None) -> None:
        self._key = key
        self._deadline = CURRENT.get().within(timeout)
        self._cursor = NOTHING_SEEN
        self._closed = False

    def _check_open(self) -> None:
        if self._closed:
            raise of_call(CancelledError("the watch is closed", may_have_run=True))

    def _in_time(self, found: Found) -> tuple[int, Change]:
        if found is None:
            raise of_call(DeadlineExceededError("no change came in time", may_have_run=True))
        return found


class Watch(BaseWatch):
    """The changes of one key. After an error or an interrupt, it goes on from where it was."""

    def _poll(self, cursor: int, patience: Deadline) -> Found:
        """Wait for a change other than the one at `cursor`, until `patience` runs out."""
        raise NotImplementedError

    def recv(self, timeout: float | None = None) -> Change:
        """The newest version, once it differs from the last one that this watch gave."""
        patience = NEVER.within(timeout)
        while True:
            self._check_open()
            cursor = self._cursor
            stamp, change = self._in_time(self._poll(cursor, patience))
            if self._cursor == cursor:  # Otherwise another thread has taken this change.
                self._cursor = stamp  # This comes last, so that an interrupt loses no change.
                return change

    __next__ = recv

    def __iter__(self) -> Self:
        return self

    def close(self) -> None:
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

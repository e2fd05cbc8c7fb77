"""A client's watch. Each change is the reply to one call, which waits at the server."""

import os

from ..transport import builtin, places
from ..transport.builtin import to_change
from ..transport.deadline import Deadline
from ..transport.watch import BaseWatch, Found, Watch
from .call import UNARY, Call
from .store import NewCall

# The server ends a wait that has timed out, so that the connection can be used again. Its reply
# may take this many seconds more.
_REPLY_SECONDS = 1.0


class PollingWatch(BaseWatch):
    """What the blocking and the asyncio client's watches share."""

    def __init__(self, new_call: NewCall, key: str, timeout: float | None) -> None:
        super().__init__(key, timeout)
        self._new_call = new_call
        self._calls: dict[Call, int] = {}  # Those in flight, with the process that made each.

    def _open_call(self, cursor: int, patience: Deadline) -> Call:
        """The caller must take the call out of `_calls` when it has ended."""
        inputs = {"key": self._key, "cursor": cursor, "wait": patience.remaining()}
        timeout = Deadline(min(self._deadline.at, patience.at + _REPLY_SECONDS)).remaining()
        call = self._new_call(UNARY, builtin.NEXT_CHANGE, inputs, {"timeout": timeout})
        call.purpose = f"watching {places.quote(self._key)}"
        self._calls[call] = os.getpid()
        if self._closed:  # Just now, by another thread.
            call.cancel()
        return call

    def _cancel(self) -> None:
        self._closed = True
        for call, pid in self._calls.copy().items():
            if pid == os.getpid():  # A forked child leaves its parent's calls alone.
                call.cancel()


class RemoteWatch(PollingWatch, Watch):
    def _poll(self, cursor: int, patience: Deadline) -> Found:
        call = self._open_call(cursor, patience)
        try:
            return to_change(call.complete())
        finally:
            del self._calls[call]

    def close(self) -> None:
        self._cancel()

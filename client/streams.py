"""Streams of results and two-way streams, for the blocking client."""

import os
from typing import Any, Self

from ..transport import errors, forks
from ..transport.deadline import NEVER
from ..transport.errors import CancelledError, DeadlineExceededError, Error, InvalidArgumentError
from ..transport.finalizers import when_gone
from ..transport.workers import WORKERS
from .call import END, LATE, Call

_INHERITED: list[Call] = []  # A forked child must not so much as free its parent's RPCs.


class OpenCall:
    """What blocking and asyncio streams share. Dropping one cancels its call."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._done_sending = self._inherited = False
        when_gone(self, _close_dropped, call, os.getpid())
        forks.in_child(self, OpenCall._after_fork)

    def _after_fork(self) -> None:
        self._inherited = True

    def _check_process(self) -> None:
        if self._inherited:
            raise CancelledError("the stream stayed with the parent of this forked process")

    def _item(self, value: Any) -> Any:
        self._check_process()
        if self._done_sending:
            raise InvalidArgumentError("nothing can be sent after done_sending()")
        return self._call.encode_item(value)


def _close_dropped(call: Call, pid: int) -> None:
    if os.getpid() != pid:
        _INHERITED.append(call)
    elif not call.ended:
        WORKERS.start_or_run(call.close)


def too_late() -> Error:
    return errors.of_call(DeadlineExceededError("no item came in time", may_have_run=True))


def at_the_end() -> EOFError:
    return EOFError("the stream has ended")


class Results(OpenCall):
    """The items of a stream. Closing it, or dropping it, cancels the handler."""

    def _start(self) -> Self:
        self._call.start()
        self._call.let_go()
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._check_process()
        if (value := self._call.receive()) is END:
            raise StopIteration
        return value

    def recv(self, timeout: float | None = None) -> Any:
        """The next item, or EOFError. After a timeout here the stream goes on."""
        self._check_process()
        if (value := self._call.receive(NEVER.within(timeout))) is END:
            raise at_the_end()
        if value is LATE:
            raise too_late()
        return value

    def close(self) -> None:
        if not self._inherited:
            self._call.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Duplex(Results):
    """A two-way stream. One thread may send while another receives."""

    def send(self, value: Any) -> None:
        """Waits while the handler is too far behind. Afterwards `value` may be overwritten."""
        if not self._call.send(self._item(value)):
            self._call.explain_end()

    def done_sending(self) -> None:
        """End the handler's iteration."""
        if not self._done_sending:
            self._call.send(self._item(END))
            self._done_sending = True

"""Streams of results, two-way streams and futures, for the blocking client."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from ..transport import errors, forks
from ..transport.deadline import NEVER, Deadline
from ..transport.errors import CancelledError, DeadlineExceededError, Error, InvalidArgumentError
from ..transport.steward import STEWARD
from ..transport.workers import WORKERS
from .call import END, Call

_INHERITED: list[Call] = []  # A forked child must not so much as free its parent's RPCs.


class Reader:
    """The receiving end of a stream. Its threads hold this, so that the stream can be dropped."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.backlog: deque[Any] = deque()
        self.inherited = False
        self._lock = threading.Lock()
        self._failure: Error | None = None
        forks.in_child(self, Reader._after_fork)

    def _after_fork(self) -> None:
        _INHERITED.append(self.call)
        self.inherited = True

    def check_process(self) -> None:
        if self.inherited:
            raise CancelledError("the stream stayed with the parent of this forked process")

    def next(self, step: Callable[[], Any], patience: Deadline = NEVER) -> Any:
        """The next value or END, by `step` unless it has been read already."""
        self.check_process()
        remaining = patience.remaining()
        if not self._lock.acquire(timeout=-1 if remaining is None else remaining):
            raise too_late()
        try:
            if self.backlog:
                return self.backlog.popleft()
            if self._failure is not None:
                raise errors.summary(self._failure)
            return self.note_failure(step)
        finally:
            self._lock.release()

    def note_failure(self, step: Callable[[], Any]) -> Any:
        """A stream that has failed must never look as if it had ended."""
        try:
            return step()
        except BaseException as error:
            if self.call.ended:
                known = isinstance(error, Error) and errors.summary(error)
                self._failure = known or _cancelled("the stream was interrupted")
            raise

    def explain_end(self) -> None:
        """The other side has ended. Its last items stay for the reader, and the cause is raised."""
        with self._lock:
            while not self.call.ended:
                if (value := self.note_failure(self.call.receive)) is not END:
                    self.backlog.append(value)
        raise errors.summary(self._failure or _cancelled("the stream has ended"))

    def close(self) -> None:
        if not self.inherited:
            self.call.cancel()
            with self._lock:
                if not self.call.ended:
                    self._failure = _cancelled("the stream is closed")
                self.call.close()
                self.backlog.clear()


class OpenCall:
    """What blocking and asyncio streams share. Dropping one cancels its call."""

    def __init__(self, call: Call, convert: Callable[[Any], Any] | None = None) -> None:
        self._call = call
        self._reader = Reader(call)
        self._convert = convert
        self._done_sending = False

    def _deliver(self, value: Any) -> Any:
        return value if self._convert is None else self._convert(value)

    def _item(self, value: Any) -> Any:
        self._reader.check_process()
        if self._done_sending:
            raise InvalidArgumentError("nothing can be sent after done_sending()")
        item = self._call.encode_item(value)
        self._done_sending = value is END
        return item

    def __del__(self) -> None:
        if not self._call.ended:
            STEWARD.soon(partial(WORKERS.start_or_run, self._reader.close))


def _cancelled(cause: str) -> Error:
    return errors.of_call(CancelledError(cause, may_have_run=True))


def too_late() -> Error:
    return errors.of_call(DeadlineExceededError("no item came in time", may_have_run=True))


def at_the_end() -> EOFError:
    return EOFError("the stream has ended")


class Results(OpenCall):
    """The items of a stream. Closing it, or dropping it, cancels the handler."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (value := self._reader.next(self._call.receive)) is END:
            raise StopIteration
        return self._deliver(value)

    def recv(self, timeout: float | None = None) -> Any:
        """The next item, or EOFError. After a timeout here the stream goes on."""
        patience = NEVER.within(timeout)
        if (value := self._reader.next(partial(self._receive_within, patience), patience)) is END:
            raise at_the_end()
        return self._deliver(value)

    def _receive_within(self, patience: Deadline) -> Any:
        call = self._call
        if patience is not NEVER and call.link is not None:
            try:
                call.link.wait(call.deadline.within(patience.remaining()))
            except Error as error:  # Any other fault is met again by `receive`, and ends the call.
                if isinstance(error, DeadlineExceededError) and patience.at < call.deadline.at:
                    raise too_late() from None
        return call.receive()

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Duplex(Results):
    """A two-way stream. One thread may send while another receives."""

    def send(self, value: Any) -> None:
        """Waits while the handler is too far behind. Afterwards `value` may be overwritten."""
        if not self._call.send(self._item(value)):
            self._reader.explain_end()

    def done_sending(self) -> None:
        """End the handler's iteration."""
        if not self._done_sending:
            self._call.send(self._item(END))


def in_background(call: Call, done: Callable[[], object]) -> Future[Any]:
    """The result of a call that has started. Cancelling the future cancels the call."""
    future: Future[Any] = Future()
    future.add_done_callback(lambda _: None if call.ended else call.cancel())
    forks.in_child(future, _orphan)
    WORKERS.start(partial(_complete, call, [future], done))
    return future


def _orphan(future: Future[Any]) -> None:
    """Its callbacks belong to the parent, and its lock may be held by a thread that is gone."""
    if vars(future)["_state"] in ("PENDING", "RUNNING"):
        Future.__init__(future)
        future.set_exception(_cancelled("the call stayed with the parent of this forked process"))


def _complete(call: Call, box: list[Future[Any]], done: Callable[[], object]) -> None:
    settle: Callable[[Future[Any], Any], None]
    try:
        outcome, settle = call.complete(), Future.set_result
    except Exception as error:
        outcome, settle = (
            errors.summary(error) if isinstance(error, Error) else error,
            Future.set_exception,
        )
    done()
    if box[0].set_running_or_notify_cancel():
        settle(box.pop(), outcome)

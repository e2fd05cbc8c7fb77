"""Streams of results, two-way streams and futures, for the blocking client."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from ..transport import errors, forks
from ..transport.errors import CancelledError, DeadlineExceededError, Error, InvalidArgumentError
from ..transport.steward import STEWARD
from ..transport.workers import WORKERS
from .call import END, Call

_INHERITED: list[Call] = []  # A forked child must not so much as free its parent's RPCs.


class OpenCall:
    """What blocking and asyncio streams share: a call that outlives the line which made it."""

    def __init__(self, call: Call, convert: Callable[[Any], Any] | None = None) -> None:
        self._call = call
        self._convert = convert
        self._receiving = threading.Lock()
        self._backlog: deque[Any] = deque()
        self._failure: Error | None = None
        self._done_sending = self._inherited = False
        forks.in_child(self, OpenCall._after_fork)

    def _after_fork(self) -> None:
        _INHERITED.append(self._call)
        self._inherited = True
        self._receiving = threading.Lock()

    def _check_process(self) -> None:
        if self._inherited:
            raise CancelledError("the stream stayed with the parent of this forked process")

    def _next(self, step: Callable[[], Any]) -> Any:
        """The next value or END, by `step` unless it has been read already."""
        self._check_process()
        with self._receiving:
            if self._backlog:
                return self._backlog.popleft()
            if self._failure is not None:
                raise errors.summary(self._failure)
            return self._note_failure(step)

    def _deliver(self, value: Any) -> Any:
        return value if self._convert is None else self._convert(value)

    def _note_failure(self, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Error as error:
            if self._call.ended:
                self._failure = errors.summary(error)
            raise

    def _item(self, value: Any) -> Any:
        self._check_process()
        if self._done_sending:
            raise InvalidArgumentError("nothing can be sent after done_sending()")
        item = self._call.encode_item(value)
        self._done_sending = value is END
        return item

    def _send(self, item: Any, last: bool) -> None:
        if not self._call.send(item) and not last:
            self._explain_end()

    def _explain_end(self) -> None:
        """The other side has ended. Its last items stay for the reader, and the cause is raised."""
        with self._receiving:
            while not self._call.ended:
                if (value := self._note_failure(self._call.receive)) is not END:
                    self._backlog.append(value)
        ended = CancelledError("the stream has ended", may_have_run=True)
        raise errors.summary(self._failure or errors.of_call(ended))

    def _close(self) -> None:
        if not self._inherited:
            self._call.cancel()
            with self._receiving:
                if not self._call.ended:
                    closed = CancelledError("the stream is closed", may_have_run=True)
                    self._failure = errors.of_call(closed)
                self._call.close()
                self._backlog.clear()

    def __del__(self) -> None:
        if not self._call.ended and not self._inherited:
            STEWARD.soon(partial(WORKERS.start, self._call.close))


def too_late(timeout: float | None) -> Error:
    error = DeadlineExceededError(f"no item came in {timeout} s", may_have_run=True)
    return errors.of_call(error)


def at_the_end() -> EOFError:
    return EOFError("the stream has ended")


class Results(OpenCall):
    """The items of a stream. Closing it, or dropping it, cancels the handler."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (value := self._next(self._call.receive)) is END:
            raise StopIteration
        return self._deliver(value)

    def recv(self, timeout: float | None = None) -> Any:
        """The next item, or EOFError. After a timeout here the stream goes on."""
        if (value := self._next(partial(self._receive_within, timeout))) is END:
            raise at_the_end()
        return self._deliver(value)

    def _receive_within(self, timeout: float | None) -> Any:
        call = self._call
        if timeout is not None and call.link is not None:
            patience = call.deadline.within(timeout)
            try:
                call.link.wait(patience)
            except Error as error:  # Any other fault is met again by `receive`, and ends the call.
                if isinstance(error, DeadlineExceededError) and patience.at < call.deadline.at:
                    raise too_late(timeout) from None
        return call.receive()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Duplex(Results):
    """A two-way stream. One thread may send while another receives."""

    def send(self, value: Any) -> None:
        """Waits while the handler is too far behind. Afterwards `value` may be overwritten."""
        self._send(self._item(value), last=False)

    def done_sending(self) -> None:
        """End the handler's iteration."""
        if not self._done_sending:
            self._send(self._item(END), last=True)


def in_background(call: Call, done: Callable[[], object]) -> Future[Any]:
    """The result of a call that has started. Cancelling the future cancels the call."""
    future: Future[Any] = Future()
    future.add_done_callback(lambda _: None if call.ended else call.cancel())
    WORKERS.start(partial(_complete, call, [future], done))
    return future


def _complete(call: Call, box: list[Future[Any]], done: Callable[[], object]) -> None:
    settle: Callable[[Future[Any], Any], None]
    try:
        outcome, settle = call.complete(), Future.set_result
    except Exception as error:
        outcome, settle = error.with_traceback(None), Future.set_exception
    done()
    if box[0].set_running_or_notify_cancel():
        settle(box.pop(), outcome)

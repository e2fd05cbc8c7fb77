"""The result of `submit`."""

import threading
from concurrent import futures
from typing import Any

from ..transport import errors, forks
from ..transport.errors import Error
from ..transport.tasks import Task
from ..transport.workers import WORKERS, clean_up
from .call import Call, cancelled


class CallFuture(futures.Future[Any]):
    """Cancelling it cancels the call. Once it is done, nothing writes to the call's targets.

    Ctrl-C can leave the lock of a plain Future held. So the methods that callers use do not take
    it, and the outcome is copied to the base class only for callbacks and for `futures.wait`.
    """

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call: Call | None = call
        self._cancelling = False
        self._settling = threading.Lock()  # The main thread never takes it.
        self._outcome: Task[Any] = Task()
        self._published: Task[Any] = Task()  # The base class has the outcome too.
        super().add_done_callback(CallFuture._note_published)
        forks.in_child(self, CallFuture._orphan)

    def start(self) -> None:
        """Wait in the background for the result of the call, which has been sent."""
        WORKERS.start(self._complete)

    def _complete(self) -> None:
        if (call := self._call) is not None:
            try:
                result, failure = call.complete(), None
            except Exception as error:
                result, failure = None, errors.summary(error) if isinstance(error, Error) else error
            self._settle(result, failure)

    def _settle(self, result: object, failure: BaseException | None) -> None:
        with self._settling:
            if self._outcome.done():
                return
            self._call, was_cancelled = None, self._cancelling
            if was_cancelled:
                self._outcome.set_exception(_Cancelled())
            elif failure is not None:
                self._outcome.set_exception(failure)
            else:
                self._outcome.set_result(result)
        if was_cancelled:
            super().cancel()
            self.set_running_or_notify_cancel()
        elif failure is not None:
            self.set_exception(failure)
        else:
            self.set_result(result)

    def _note_published(self: Any) -> None:
        self._published.set_result(None)

    def cancel(self) -> bool:
        if not self._outcome.done():
            clean_up(self._cancel)
        return self.cancelled()

    def _cancel(self) -> None:
        self._cancelling = True
        if (call := self._call) is not None:
            if call.form.into is None:
                WORKERS.start_or_run(call.close)
            else:
                call.close()  # It waits for the last write.
        self._settle(None, None)

    def cancelled(self) -> bool:
        return self._outcome.done() and type(self._outcome.exception()) is _Cancelled

    def done(self) -> bool:
        return self._outcome.done()

    def running(self) -> bool:
        return False  # It can be cancelled until it is done.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not (self._outcome.done() or self._published.wait(timeout) or self._outcome.done()):
            raise TimeoutError
        if self.cancelled():
            raise futures.CancelledError
        return self._outcome.exception()

    def result(self, timeout: float | None = None) -> Any:
        try:
            self.exception(timeout)
            return self._outcome.result()
        finally:
            del self  # An error's traceback leads back to this frame.

    def _orphan(self) -> None:
        """Its callbacks belong to the parent, and a thread that is gone may hold its lock."""
        if not self._outcome.done():
            futures.Future.__init__(self)
            failure = cancelled("the call stayed with the parent of this forked process")
            self._outcome.set_exception(failure)
            self.set_exception(failure)


class _Cancelled(Exception):
    """The outcome of a future that was cancelled."""

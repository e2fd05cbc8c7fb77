"""The threads that make our CUDA calls.

CUDA keeps a current device and a graph capture mode for each thread. Ours are set as we need them,
and no user code runs on these threads, so the user's are never changed. Nothing has to be restored
either: going back to device 0 would make a context there. And since Ctrl-C reaches only the main
thread, the bookkeeping that is done here is never left half finished.
"""

import functools
import logging
import sys
import threading
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

from ..errors import Error, UnavailableError
from ..interrupts import insist, is_nested, nested
from ..steward import STEWARD
from ..tasks import Task, settle
from ..workers import Workers

P = ParamSpec("P")
T = TypeVar("T")

LOG = logging.getLogger("tensorwire")

_THREADS = Workers()
_local = threading.local()


class Job(Generic[T]):
    """A step for a GPU thread. Keep the job before starting it, so that it can always be ended."""

    def __init__(self, step: Callable[[], T]) -> None:
        self.task: Task[T] = Task()
        self._step = [step]
        self._fate: dict[str, bool] = {}  # The thread and `end` race to decide it.

    def start(self) -> None:
        if is_nested():  # The step could wait for ever for the lock that this thread holds.
            raise nested()
        if sys.is_finalizing():  # No other thread runs any more.
            raise UnavailableError("cannot use the GPU while the interpreter is shutting down")
        STEWARD.start()
        _THREADS.start(self._run)

    def _run(self) -> None:
        _local.is_gpu_thread = True
        if self._fate.setdefault("runs", True):
            settle([self.task], lambda: self._step.pop()())

    def end(self) -> None:
        """Once this returns, the step has finished or will never begin."""
        if self._fate.setdefault("runs", False):
            insist(self.task.wait)


def on_gpu_thread(step: Callable[P, T]) -> Callable[P, T]:
    """The step runs on a GPU thread.

    It may be reading or writing the caller's tensors, so even Ctrl-C waits for it to end.
    """

    @functools.wraps(step)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if getattr(_local, "is_gpu_thread", False):
            return step(*args, **kwargs)
        job = Job(functools.partial(step, *args, **kwargs))
        try:
            job.start()
            return job.task.result()
        except BaseException:
            job.end()
            del job  # Its task may hold this exception, whose traceback leads back here.
            raise

    return call


def in_background(step: Callable[..., object], *args: object) -> None:
    """For housekeeping, which has no caller to give an error to."""

    def logged() -> None:
        try:
            step(*args)
        except Error as error:
            LOG.warning("cannot give GPU memory back: %s", error)
        except Exception:
            LOG.exception("housekeeping for the GPU failed")

    Job(logged).start()

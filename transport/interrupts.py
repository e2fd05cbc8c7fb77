"""Surviving an exception that a signal handler raises, such as KeyboardInterrupt.

Python runs signal handlers on the main thread, between any two bytecodes. So no `finally` block on
that thread is sure to run to its end, and even `with lock:` can leave its lock held. Code that may
run there keeps to these rules:

- Work that is rare or intricate, such as connecting and closing, runs on another thread. See
  `workers.shielded`.
- Every lock is an RLock, which knows its owner. Each public operation catches the exception at its
  outermost level, and releases what this thread still holds. See `guarded`.
- Shared state changes in one step, or in an order that can lose a block but never hand one out
  twice. A pool that finds a change unfinished rebuilds itself from its record of live blocks.
- Finalizers run no Python code on the thread that drops an object. See `finalizers`.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from . import forks
from .errors import Error, UnsupportedError, of_call

T = TypeVar("T")

_OWNERSHIP = threading.Condition(forks.LOCK)


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def is_interrupt(error: BaseException) -> bool:
    """Whether an exception may have come from outside the step that it ended.

    A signal handler may raise anything: a TimeoutError, which unlike the system's has no errno,
    or the error of a call that it made itself.
    """
    if isinstance(error, Error):
        expected = not error.from_call
    elif isinstance(error, OSError):
        expected = error.errno is not None
    else:
        expected = isinstance(error, MemoryError)
    return not expected and on_main_thread()


def raise_if_interrupt(error: BaseException) -> None:
    """For an `except` clause that would otherwise swallow a signal handler's exception."""
    if is_interrupt(error):
        raise error


def owns(lock: "threading.RLock") -> bool:
    """Whether this thread holds the lock."""
    return _may_notify(threading.Condition(lock))


def is_nested() -> bool:
    """Whether a signal handler or a finalizer has paused this thread while it held forks.LOCK."""
    return _may_notify(_OWNERSHIP)


def _may_notify(condition: threading.Condition) -> bool:
    try:
        condition.notify(0)  # It does nothing, but only the lock's owner may ask for it.
    except RuntimeError:
        return False
    return True


def nested() -> Error:
    return of_call(
        UnsupportedError(
            "a signal handler or a finalizer cannot use tensorwire just now, because it has "
            "paused an operation on the same thread: set a flag there, or use another thread"
        )
    )


def release(lock: "threading.RLock") -> None:
    """Release a lock as often as this thread holds it, which is usually never."""
    try:
        while True:
            lock.release()
    except RuntimeError:
        pass


def locked(lock: "threading.RLock", step: Callable[..., T], *arguments: Any) -> T:
    """Run a step under a lock, and never leave it held. Only forks.LOCK may be held already."""
    if lock is forks.LOCK and is_nested():  # A failure must not release it under its holder.
        return step(*arguments)
    try:
        with lock:
            return step(*arguments)
    except BaseException:
        release(lock)
        raise


def guarded(operation: Callable[..., T], *arguments: Any) -> T:
    """Run an operation that may take forks.LOCK, and never leave that held."""
    if is_nested():
        raise nested()
    try:
        return operation(*arguments)
    except BaseException:
        release(forks.LOCK)
        raise


def insist(step: Callable[[], object]) -> None:
    """For a clean-up that may be repeated. Ctrl-C restarts it, and is raised afterwards."""
    try:
        step()
    except KeyboardInterrupt:
        insist(step)
        raise

"""What happens to the library's state when the process forks."""

import os
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# Guards all the bookkeeping of memory, and is held across a fork so that a child never inherits
# it half done. Nothing slow happens under it, and no finalizer of ours takes it. It is
# reentrant for a user's finalizer, which may close a client in the middle of any allocation.
LOCK = threading.RLock()

_Hooks = weakref.WeakKeyDictionary[Any, Callable[[Any], object]]
_before: _Hooks = weakref.WeakKeyDictionary()
_in_child: _Hooks = weakref.WeakKeyDictionary()


def before(target: T, action: Callable[[T], object]) -> None:
    """Run `action(target)` under LOCK before each fork, for as long as `target` lives."""
    with LOCK:
        _before[target] = action


def in_child(target: T, action: Callable[[T], object]) -> T:
    """Run `action(target)` in each forked child, for as long as `target` lives."""
    with LOCK:
        _in_child[target] = action
    return target


def own(sock: socket.socket) -> socket.socket:
    """Make a socket non-blocking, and keep it from children.

    A child closes it without `shutdown`, which would end it for the parent too. Left open, it
    would hide the parent's death from the peer.
    """
    sock.setblocking(False)
    return in_child(sock, socket.socket.close)


def _run(hooks: _Hooks) -> None:
    for target, action in list(hooks.items()):
        action(target)


def _prepare() -> None:
    LOCK.acquire()
    _run(_before)


def _start_child() -> None:
    LOCK.release()
    _run(_in_child)


os.register_at_fork(before=_prepare, after_in_parent=LOCK.release, after_in_child=_start_child)

"""What happens to the library's state when the process forks."""

import os
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# Guards all the bookkeeping of memory, and is held across a fork so that a child never inherits
# it half done. Nothing slow happens under it, and no finalizer of ours takes it. On the main
# thread, take it only inside `interrupts.guarded`.
LOCK = threading.RLock()

# The keys are weak references. Each removes itself in one call, with no Python code that Ctrl-C
# could meet, which is not so for a WeakKeyDictionary.
_Hooks = dict[weakref.ref[Any], Callable[[Any], object]]
_before: _Hooks = {}
_in_child: _Hooks = {}


def before(target: T, action: Callable[[T], object]) -> None:
    """Run `action(target)` under LOCK before each fork, for as long as `target` lives."""
    _before[weakref.ref(target, _before.pop)] = action


def in_child(target: T, action: Callable[[T], object]) -> T:
    """Run `action(target)` in each forked child, for as long as `target` lives."""
    _in_child[weakref.ref(target, _in_child.pop)] = action
    return target


def own(sock: socket.socket) -> socket.socket:
    """Make a socket non-blocking, and keep it from children.

    A child closes it without `shutdown`, which would end it for the parent too. Left open, it
    would hide the parent's death from the peer.
    """
    sock.setblocking(False)
    return in_child(sock, socket.socket.close)


def _run(hooks: _Hooks) -> None:
    for reference, action in hooks.copy().items():
        if (target := reference()) is not None:
            action(target)


def _prepare() -> None:
    try:
        _run(_before)
    except KeyboardInterrupt:  # Python goes on with the fork whatever is raised here.
        _run(_before)
        raise


# The lock's own methods are registered apart from the hooks, so that no interrupt can skip them.
# Those for before a fork run from last to first.
os.register_at_fork(before=_prepare)
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
os.register_at_fork(after_in_child=lambda: _run(_in_child))

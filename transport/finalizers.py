"""Clean-up for objects that may die on one of our threads.

`weakref.finalize` walks its registry at exit. If a thread of ours changed that just then, the walk
would fail, and with it the program's own clean-up, such as of temporary folders.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

_waiting: dict[int, weakref.ref[Any]] = {}


def when_gone(target: object, job: Callable[..., object], *arguments: Any) -> Callable[[], object]:
    """Run `job` when `target` dies, but not at exit. Gives a function that calls this off."""
    forget, exiting = _waiting.pop, sys.is_finalizing  # At exit, this module's names may be gone.

    def run(reference: weakref.ref[Any]) -> None:
        if forget(id(reference), None) is not None and not exiting():
            job(*arguments)

    reference = weakref.ref(target, run)
    _waiting[id(reference)] = reference
    return lambda: forget(id(reference), None)

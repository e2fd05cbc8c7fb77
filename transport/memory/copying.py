"""Copying arrays, on several cores when there is enough to share."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable

from ..dtypes import Array
from ..interrupts import insist
from ..limits import KiB, MiB
from ..workers import WORKERS

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_THREADS = min(CORES, 4)  # More do not add memory bandwidth.
_SHARE = 2 * MiB  # Less than this is copied before another thread wakes.
_STRIPS_FROM, _SMALLEST_STRIP, _CACHE = 128 * KiB, 4 * KiB, 32 * KiB
_FEW, _LEAP = 4, 512  # Elements of the last axis, and bytes between them.

Copy = tuple[Array, Array]


def copy_one(target: Array, source: Array) -> None:
    """NumPy's inner loop runs along the last axis. That is slow if it is short, or leaps."""
    if source.nbytes >= _STRIPS_FROM and not source.flags.c_contiguous and source.ndim > 1:
        length, leap = source.shape[-1], abs(source.strides[-1])
        # Leaps of a power of two land in the same few sets of the cache, so fewer stay in it.
        width = 1 if length <= _FEW else _CACHE // max(math.gcd(leap, 4 * _LEAP), _LEAP // 2)
        if leap >= _LEAP and width < length <= width * source.nbytes // _SMALLEST_STRIP:
            for start in range(0, length, width):
                target[..., start : start + width] = source[..., start : start + width]
            return
    target[...] = source


def copy_all(copies: list[Copy], total: int) -> None:
    """Do each (target, source) copy. No thread touches any of them after this ends."""
    if total < 2 * _SHARE or _THREADS < 2:
        for target, source in copies:
            copy_one(target, source)
        return
    threads = min(_THREADS, total // _SHARE)
    # Helpers take the large end, where they seldom need the GIL, and the caller the small one.
    pieces = [piece for copy in copies for piece in _divide(copy, total // threads)]
    jobs = deque(sorted(pieces, key=lambda copy: copy[0].nbytes))
    del pieces
    busy = [threading.RLock() for _ in range(threads - 1)]
    try:
        for lock in busy:
            WORKERS.start_or_run(lambda lock=lock: _help(jobs, lock))  # type: ignore[misc]
        _drain(jobs.popleft)
        _join(jobs, busy)
    except BaseException:
        insist(lambda: _join(jobs, busy))
        raise


def _join(jobs: deque[Copy], busy: list["threading.RLock"]) -> None:
    """Wait for the helpers. Their locks are kept, so that one which is late never begins."""
    jobs.clear()
    for lock in busy:
        lock.acquire()


def _divide(copy: Copy, share: int) -> list[Copy]:
    """As few pieces as will do: libc's large copies bypass the cache, and run twice as fast."""
    target, source = copy
    count = -(-target.nbytes // (share + 4096))
    if count < 2:
        return [copy]
    if target.flags.c_contiguous and source.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
    else:
        target, source = target.squeeze(), source.squeeze()
    step = -(-len(target) // count)
    return [(target[i : i + step], source[i : i + step]) for i in range(0, len(target), step)]


def _help(jobs: deque[Copy], busy: "threading.RLock") -> None:
    if busy.acquire(blocking=False):
        try:
            _drain(jobs.pop)
        finally:
            busy.release()


def _drain(take: Callable[[], Copy]) -> None:
    while True:
        try:
            target, source = take()
        except IndexError:
            return
        copy_one(target, source)

"""Holding GPU memory back from reuse while the user's kernels may still be queued on it."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable

from .. import forks
from ..errors import Error
from ..finalizers import when_gone
from ..steward import STEWARD, Chore
from ..tasks import Task
from . import cuda
from .devices import DEVICES
from .events import USER_STREAMS, Event, are_done, wait_for
from .threads import LOG, in_background, on_gpu_thread

_Entry = tuple[int, Callable[[], object]]  # The size of some memory, and what releases it.


class Quarantine(Chore):
    """Memory is released once the user's streams have passed the point at which it was dropped.

    All that was dropped since the last look shares one set of events, and nothing waits for them.
    """

    def __init__(self) -> None:
        self._reset()
        forks.in_child(self, Quarantine._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._dropped: deque[tuple[int | None, _Entry]] = deque()
        # These two are by GPU, with None for pinned memory, which any GPU may be using.
        self._unfenced: defaultdict[int | None, list[_Entry]] = defaultdict(list)
        self._fenced: dict[int | None, deque[tuple[list[Event], list[_Entry]]]] = {}
        self._is_due = False  # A look has been asked for, and has not yet begun.
        self.size = 0  # Of all that was still held back at the last look.

    def add(
        self, device: int | None, size: int, release: Callable[[], object], urgent: bool = False
    ) -> None:
        """`release` will run on a GPU thread. Safe in a finalizer."""
        if not cuda.PROCESS.forked:
            self._dropped.append((device, (size, release)))
            self.enlist()
            if urgent and not self._is_due:
                STEWARD.soon(self._look_soon)

    def _look_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            try:
                in_background(self._look)
            except Error:  # There is no thread to be had, so the next tick tries again.
                self._is_due = False

    def tend(self, now: float) -> bool:
        if not (self._dropped or self._unfenced or self._fenced or self._lock.locked()):
            return False
        self._look_soon()
        return True

    @on_gpu_thread
    def release_finished(self, wait: bool = False) -> None:
        """Release what the GPUs are done with, or with `wait` all that no capture holds up."""
        _catch_up()
        self._look()
        if wait:
            with self._lock:
                events = [event for fences in self._fenced.values() for event in fences[-1][0]]
            wait_for(events)
            self._look()
        _catch_up()  # A release may have dropped the last reference to a whole segment.

    def _look(self) -> None:
        with self._lock:
            self._is_due = False
            while self._dropped:
                device, entry = self._dropped.popleft()
                self._unfenced[device].append(entry)
                self.size += entry[0]
            for device in {*self._unfenced, *self._fenced}:
                for size, release in self._finished(device):
                    self.size -= size
                    release()

    def _finished(self, device: int | None) -> list[_Entry]:
        fences, finished = self._fenced.pop(device, deque()), []
        try:
            if device in self._unfenced and (events := _fence(device)) is not None:
                fences.append((events, self._unfenced.pop(device)))
            while fences and are_done(fences[0][0]):
                finished += fences.popleft()[1]
        except Error as error:  # After a fault in CUDA, no kernel runs in this process again.
            LOG.warning("cannot tell whether the GPU is done with some memory: %s", error)
            finished += self._unfenced.pop(device, [])
            while fences:
                finished += fences.popleft()[1]
        if fences:
            self._fenced[device] = fences
        return finished


def _fence(device: int | None) -> list[Event] | None:
    events: list[Event] = []
    for gpu in filter(cuda.has_context, DEVICES.in_use()) if device is None else [device]:
        if (fence := USER_STREAMS.fence(gpu)) is None:
            return None
        events += fence
    return events


class _Marker:
    pass


def _catch_up() -> None:
    """Wait for the finalizers of all that has died so far. They run in order."""
    reached: Task[None] = Task()
    when_gone(_Marker(), reached.set_result, None)
    reached.wait()


QUARANTINE = Quarantine()

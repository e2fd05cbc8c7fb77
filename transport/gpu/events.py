"""Ordering our work on a GPU with the work on the user's streams."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from ..errors import InvalidArgumentError
from ..finalizers import when_gone
from . import cuda
from .threads import on_gpu_thread

# Each stream's handle, with the object that keeps it alive. With None, its owner may destroy it.
Streams = dict[int, object]

_REMEMBERED_STREAMS = 64
_CAPTURE_SECONDS = 10.0  # How long a call waits for another thread's capture to end.
_PER_THREAD_STREAM = 2

_spare_events: defaultdict[int, list[int]] = defaultdict(list)


class Event:
    """It is done once all the work that was on `stream` when it was made is. Only on a GPU thread.

    Its handle is used again and never destroyed, so dropping an event makes no CUDA call.
    """

    __slots__ = ("__weakref__", "device", "handle", "was_seen_done")

    def __init__(self, device: int, stream: int) -> None:
        self.device, spare = device, _spare_events[device]
        self.was_seen_done = False  # Then nothing needs to wait for it again.
        try:
            self.handle = spare.pop()
        except IndexError:
            self.handle = cuda.new_event(device)
        when_gone(self, spare.append, self.handle)
        cuda.record(device, stream, self.handle)


def _nameable(stream: int) -> int:
    """Only its own thread can name a per-thread stream, but the legacy stream waits for those."""
    return stream if stream > _PER_THREAD_STREAM else cuda.LEGACY_STREAM


def current_streams(device: int) -> Streams:
    """The calling thread's, in CuPy and in PyTorch. JAX has none: its arrays are waited for."""
    streams = [cuda.current_stream(device)]
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(device)
        # PyTorch never destroys its own streams. It numbers any other by its handle.
        is_foreign = stream.stream_id == stream.cuda_stream
        streams.append((stream.cuda_stream, None if is_foreign else stream))
    found = {handle: owner for handle, owner in streams if handle > _PER_THREAD_STREAM}
    if defaults := [handle for handle, _ in streams if handle <= _PER_THREAD_STREAM]:
        # The legacy stream needs remembering only where it stands for a per-thread one.
        found[cuda.LEGACY_STREAM] = _PER_THREAD_STREAM in defaults or None
    return found


def mark(device: int) -> tuple[Event, ...]:
    """Events for the work that is now on the calling thread's current streams."""
    return mark_streams(device, current_streams(device))


@on_gpu_thread
def mark_streams(device: int, streams: Streams) -> tuple[Event, ...]:
    events = tuple(Event(device, stream) for stream in _outside_capture(device, streams))
    USER_STREAMS.add(device, streams)
    return events


def _outside_capture(device: int, streams: Iterable[int]) -> list[int]:
    """The streams, once none of them is being captured into a graph.

    The legacy stream cannot be used while any blocking stream is captured. That capture may be
    another thread's, so it is waited for. A capture of one of the caller's own streams is an error.
    """
    ordered = sorted(set(map(_nameable, streams)), reverse=True)
    end = time.monotonic() + _CAPTURE_SECONDS
    for stream in ordered:
        while cuda.is_capturing(device, stream):
            if stream != cuda.LEGACY_STREAM or time.monotonic() > end:
                raise InvalidArgumentError(
                    "a GPU tensor cannot be used while its stream is being captured into a CUDA "
                    "graph: make the call before or after the capture"
                )
            time.sleep(0.001)
    return ordered


@on_gpu_thread
def hold_back(device: int, streams: Streams, events: Iterable[Event]) -> None:
    """Make what is queued on `streams` from now on wait for `events`."""
    ordered = _outside_capture(device, streams)
    for event in unfinished(events):
        for stream in ordered:
            cuda.follow(device, stream, event.handle)


def unfinished(events: Iterable[Event]) -> set[Event]:
    """Those that may still have to be waited for. This asks nothing of CUDA."""
    return {event for event in events if not event.was_seen_done}


def wait_for(events: Iterable[Event]) -> None:
    if pending := unfinished(events):
        _wait_for(pending)


@on_gpu_thread
def _wait_for(events: Iterable[Event]) -> None:
    for event in events:
        cuda.wait_for_event(event.device, event.handle)
        event.was_seen_done = True


def are_done(events: Iterable[Event]) -> bool:
    pending = unfinished(events)
    return not pending or _are_done(pending)


@on_gpu_thread
def _are_done(events: Iterable[Event]) -> bool:
    for event in events:
        if not cuda.is_done(event.device, event.handle):
            return False
        event.was_seen_done = True
    return True


class UserStreams:
    """The streams that the user has had current in a call of ours. Only on a GPU thread.

    CUDA has no way to wait for all streams that is safe during a graph capture, so these and the
    legacy stream stand for all of them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._streams: defaultdict[int, Streams] = defaultdict(dict)  # The latest is last.
        # For the work that was on streams when they were forgotten.
        self._last_events: defaultdict[int, list[Event]] = defaultdict(list)
        self._behind_legacy: dict[int, int] = {}

    def add(self, device: int, streams: Streams) -> None:
        with self._lock:
            known = self._streams[device]
            for stream, owner in streams.items():
                if owner is not None:
                    known.pop(stream, None)
                    known[stream] = owner
            for stream in list(known)[:-_REMEMBERED_STREAMS]:
                if (event := _record_unless_captured(device, stream)) is not None:
                    self._unfinished(device).append(event)
                    del known[stream]

    def _unfinished(self, device: int) -> list[Event]:
        events = self._last_events[device]
        events[:] = [event for event in events if not are_done([event])]
        return events

    def fence(self, device: int) -> list[Event] | None:
        """Events for the work that is now on all of them. None while one is being captured.

        Touching the legacy stream would invalidate a capture that began just now. A blocking
        stream of our own waits for the legacy stream as well, and is safe to use at any time.
        """
        with self._lock:
            events = self._unfinished(device)[:]
            for stream in self._streams[device]:
                if (event := _record_unless_captured(device, stream)) is None:
                    return None
                events.append(event)
            if device not in self._behind_legacy:
                self._behind_legacy[device] = cuda.new_stream(device, blocking=True)
            return [*events, Event(device, self._behind_legacy[device])]


def _record_unless_captured(device: int, stream: int) -> Event | None:
    if cuda.is_capturing(device, stream):
        return None
    event = Event(device, stream)
    # A capture may have begun just now. Its event is harmless for as long as nothing looks at it.
    return None if cuda.is_capturing(device, stream) else event


USER_STREAMS = UserStreams()

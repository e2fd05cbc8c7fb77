"""Measuring a lane with the echo that every server has. No user's handler runs."""

import math
import statistics
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from ..transport import builtin, dtypes
from ..transport.deadline import Deadline
from ..transport.dtypes import Array, DType
from ..transport.errors import DeadlineExceededError, Error
from ..transport.tensor import Tensor
from .client import Client

_WARM_UP_CALLS = 3
_COPIES = 5
_CALL_SECONDS = 60.0

# Makes one call within a timeout, and gives the seconds that count.
Trip = Callable[[float | None], float]


@dataclass(frozen=True)
class Payload:
    """The names, types and shapes of what a call carries. The bytes are random."""

    tensors: dict[str, tuple[DType, tuple[int, ...]]]

    @classmethod
    def of_size(cls, size: int) -> "Payload":
        return cls({"bytes": (dtypes.UINT8, (size,))})

    @classmethod
    def like(cls, tensors: Iterable[tuple[str, Array]]) -> "Payload":
        """Where random bytes are no valid elements, as for bool and text, uint8 stands in."""
        return cls(
            {
                name: (dtypes.UINT8, (array.nbytes,))
                if array.dtype.kind in "bSU"
                else (dtypes.numeric(array.dtype), array.shape)
                for name, array in tensors
            }
        )

    @property
    def nbytes(self) -> int:
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.tensors.values())

    def make(self) -> dict[str, Array]:
        bits, arrays = np.random.SFC64(), {}
        for name, (dtype, shape) in self.tensors.items():
            size = dtype.itemsize * math.prod(shape)
            raw = bits.random_raw(size // 8 + 1).view(np.uint8)[:size]
            arrays[name] = raw.view(dtype.numpy).reshape(shape)
        return arrays

    def copy_seconds(self) -> float:
        """A plain copy on one core, there and back, between warm pages."""
        here, there, best = self.make(), self.make(), math.inf
        for _ in range(_COPIES):
            start = perf_counter()
            for source, target in ((here, there), (there, here)):
                for name, array in source.items():
                    target[name][...] = array
            best = min(best, perf_counter() - start)
        return best


@dataclass(frozen=True)
class Pace:
    duration: float
    rate: float | None = None  # Calls a second from each client. None is as fast as it goes.


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    calls: int
    p50: float
    p99: float
    calls_per_second: float


def echo_trip(client: Client, payload: Payload, device: str | None) -> Trip:
    arrays = payload.make()
    form: Any = (
        {"framework": "numpy"} if device is None else {"framework": "tensor", "device": device}
    )

    def trip(timeout: float | None) -> float:
        for array in arrays.values():
            _bytes(array)[::1024] += 1  # So that the bytes of an earlier call cannot pass.
        sent = arrays if device is None else {n: Tensor(a).to(device) for n, a in arrays.items()}
        start = perf_counter()
        reply = client.call(builtin.ECHO, {"payload": sent}, timeout=timeout, **form)
        elapsed = perf_counter() - start
        for name, array in arrays.items():
            back = reply[name] if device is None else reply[name].to("cpu").numpy()
            same_kind = (back.dtype, back.shape) == (array.dtype, array.shape)
            if not (same_kind and np.array_equal(_bytes(back), _bytes(array))):
                raise Error(f"{name!r} came back changed on the {client.lane} lane")
        return elapsed

    return trip


def describe_trip(client: Client) -> Trip:
    """For a server that has no echo."""

    def trip(timeout: float | None) -> float:
        start = perf_counter()
        client.describe(timeout)
        return perf_counter() - start

    return trip


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def measure(trips: Sequence[Trip], pace: Pace, deadline: Deadline) -> Timing:
    """Runs each trip again and again, on a thread of its own."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(len(trips))
    try:
        futures = [pool.submit(_repeat, trip, pace, deadline, stop) for trip in trips]
        runs = [future.result() for future in as_completed(futures)]
    finally:
        stop.set()
        pool.shutdown(wait=False)  # Closing the clients ends any call that is still out.
    times = sorted(time for run, _ in runs for time in run)
    rate = sum(len(run) / span for run, span in runs)
    return Timing(len(times), statistics.median(times), times[len(times) * 99 // 100], rate)


def _repeat(
    trip: Trip, pace: Pace, deadline: Deadline, stop: threading.Event
) -> tuple[list[float], float]:
    """The time of each call, and of the whole run."""
    warm_by = perf_counter() + pace.duration
    for _ in range(_WARM_UP_CALLS):
        trip(deadline.within(_CALL_SECONDS).remaining())
        if perf_counter() > warm_by:
            break
    times: list[float] = []
    start, behind = perf_counter(), 0.0
    while not times or (perf_counter() < start + pace.duration and not stop.is_set()):
        try:
            times.append(behind + trip(deadline.within(_CALL_SECONDS).remaining()))
        except DeadlineExceededError:
            if times and deadline.is_over():
                break
            raise
        if pace.rate is not None:
            # A slow call also holds up those that fall due meanwhile, and their times show it.
            behind = max(0.0, times[-1] - 1 / pace.rate)
            stop.wait(start + min(len(times) / pace.rate, pace.duration) - perf_counter())
    return times, perf_counter() - start

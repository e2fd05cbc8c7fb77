"""Measuring a lane with the echo that every server has. No user's handler runs."""

import statistics
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from ..transport import builtin
from ..transport.errors import Error
from .client import Client

_WARM_UP_CALLS = 3
_MIN_CALLS = 3
_TIMEOUT = 30.0


@dataclass(frozen=True)
class Measurement:
    """Round trips that carried `size` bytes each way. Times are in seconds."""

    size: int
    calls: int
    p50: float
    p99: float

    @property
    def bytes_per_second(self) -> float:
        return 2 * self.size / self.p50


def measure(client: Client, size: int, seconds: float) -> Measurement:
    payload = np.frombuffer(np.random.default_rng().bytes(size), np.uint8).copy()
    for _ in range(_WARM_UP_CALLS):
        _echo(client, payload)
    times: list[float] = []
    end = perf_counter() + seconds
    while len(times) < _MIN_CALLS or perf_counter() < end:
        times.append(_echo(client, payload))
    times.sort()
    return Measurement(size, len(times), statistics.median(times), times[len(times) * 99 // 100])


def _echo(client: Client, payload: np.ndarray) -> float:
    payload[::1024] += 1  # So that the bytes of an earlier call cannot pass.
    start = perf_counter()
    reply = client.call(builtin.ECHO, {"payload": payload}, timeout=_TIMEOUT)
    elapsed = perf_counter() - start
    if not np.array_equal(reply, payload):
        raise Error(f"{len(payload)} bytes came back changed on the {client.lane} lane")
    return elapsed

"""The calling side of an exchange, and the loops that time it. Runs in the caller's process."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter
from typing import Any

from .contenders import Call, Contender
from .values import checksum, touch
from .workloads import Workload

_WINDOW = 0.02
_WARM_LIMIT = 3.0


class WrongResultError(Exception):
    """The request or the reply did not arrive as it was sent."""


class Caller:
    def __init__(self, call: Call, requests: list[Any], workload: Workload) -> None:
        self._call = call
        self._requests = requests
        self._expected = workload.reply.expected
        self._calls = 0

    def time(self, seconds: float = 0, at_least: int = 1) -> list[float]:
        """The duration of each exchange, which includes letting go of the reply."""
        durations: list[float] = []
        call, deadline = self._call, perf_counter() + seconds
        while len(durations) < at_least or perf_counter() < deadline:
            request, (expected, _) = self._next()
            start = perf_counter()
            pages = touch(call(request))
            durations.append(perf_counter() - start)
            if pages != expected:
                raise WrongResultError(f"call {self._calls} gave a wrong result")
        return durations

    def warm(self) -> None:
        """Call until two windows in a row are no faster than the best before them."""
        best, steady, deadline = float("inf"), 0, perf_counter() + _WARM_LIMIT
        while steady < 2 and perf_counter() < deadline:
            latest = median(self.time(_WINDOW))
            steady = steady + 1 if latest > 0.9 * best else 0
            best = min(best, latest)

    def check(self) -> None:
        """Make one call, and check every byte of the reply."""
        request, (_, expected) = self._next()
        if checksum(self._call(request)) != expected:
            raise WrongResultError(f"call {self._calls} gave a wrong result")

    def _next(self) -> tuple[Any, tuple[bytes, int]]:
        call = self._calls
        self._calls += 1
        return self._requests[call % len(self._requests)], self._expected[
            call % len(self._expected)
        ]


@contextmanager
def open_caller(contender: Contender, address: str, workload: Workload) -> Iterator[Caller]:
    requests = workload.request.values()
    with contender.connect(address, workload) as call:
        yield Caller(call, requests, workload)

"""The calling side of an exchange, and the loops that time it. Runs in the caller's process."""

from asyncio import Runner
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter, sleep
from typing import Any

from .contenders import Call, Contender
from .values import checksum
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
        self._read = workload.reply.read
        self._model = workload.model
        self._calls = 0

    def time(self, seconds: float = 0, at_least: int = 1) -> list[float]:
        """The duration of each exchange, which includes letting go of the reply."""
        return self._time(self._schedule(seconds, at_least))

    def pace(self, seconds: float, hertz: float) -> list[float]:
        """The same, with an exchange on each tick of a clock, and without the model's time."""
        durations, start = [], perf_counter()
        for tick in range(1, round(seconds * hertz) + 1):
            sleep(max(0, start + tick / hertz - perf_counter()))
            [duration] = self.time()
            durations.append(duration - (self._model.seconds() if self._model else 0))
        return durations

    def count(self, start: float, end: float) -> int:
        """The exchanges between two readings of `perf_counter`, which all processes share."""
        self.time(start - perf_counter(), 0)
        return len(self.time(end - perf_counter(), 0))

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
        self._verify(checksum(self._call_to_check(request)), expected)

    def _time(self, schedule: Iterator[tuple[Any, bytes]]) -> list[float]:
        durations, call, read = [], self._call, self._read
        for request, expected in schedule:
            start = perf_counter()
            pages = read(call(request))
            durations.append(perf_counter() - start)
            self._verify(pages, expected)
        return durations

    def _call_to_check(self, request: Any) -> Any:
        return self._call(request)

    def _schedule(self, seconds: float, at_least: int) -> Iterator[tuple[Any, bytes]]:
        deadline, enough = perf_counter() + seconds, self._calls + at_least
        while self._calls < enough or perf_counter() < deadline:
            request, (pages, _) = self._next()
            yield request, pages

    def _next(self) -> tuple[Any, tuple[bytes, int]]:
        call = self._calls
        self._calls += 1
        return self._requests[call % len(self._requests)], self._expected[
            call % len(self._expected)
        ]

    def _verify(self, found: object, expected: object) -> None:
        if found != expected:
            raise WrongResultError(f"call {self._calls} gave a wrong result")


class AsyncCaller(Caller):
    """Awaits its calls in one task, so that starting the event loop is not timed."""

    def __init__(self, call: Call, workload: Workload, runner: Runner) -> None:
        super().__init__(call, workload.request.values(), workload)
        self._runner = runner

    def _time(self, schedule: Iterator[tuple[Any, bytes]]) -> list[float]:
        durations: list[float] = []

        async def exchange() -> None:
            for request, expected in schedule:
                start = perf_counter()
                pages = self._read(await self._call(request))
                durations.append(perf_counter() - start)
                self._verify(pages, expected)

        self._runner.run(exchange())
        return durations

    def _call_to_check(self, request: Any) -> Any:
        return self._runner.run(self._call(request))


@contextmanager
def open_caller(contender: Contender, address: str, workload: Workload) -> Iterator[Caller]:
    with contender.connect(address, workload) as call:
        if isinstance(call, Caller):
            yield call
        else:
            yield Caller(call, workload.request.values(), workload)

"""The method: contenders take turns at one workload after another."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from time import monotonic

import numpy as np

from .caller import Caller
from .contenders import Contender
from .pair import Pair
from .report import Row
from .usage import MIB, cpu_seconds, peak_pss, pss
from .worker import WorkerError
from .workloads import Workload

_SETTLE_LIMIT = 4.0
_SLOW = 0.55  # A contender that needs more seconds than this for a call gets a single turn.


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: float  # The timed part of a turn.
    hertz: float | None = None  # Calls a second while timing. Without it, they follow at once.
    quick: bool = False


class _Trial:
    """One contender at one workload."""

    def __init__(self, pair: Pair, workload: Workload) -> None:
        self.pair = pair
        self.row: Row = {"workload": workload.name, "contender": pair.contender.name}
        self._workload = workload
        self._durations: list[float] = []
        self._cpu = 0.0
        self.connected = False

    def take_turn(self, step: Callable[..., None], *arguments: object) -> None:
        """A failure closes the pair and ends the trial, but not the run."""
        if self.pair.closed:
            return
        try:
            with self.pair.turn():
                step(self, *arguments)
        except WorkerError as error:
            self.pair.close()
            self.row["note"] = f"{'failed' if self.connected else 'skipped'}: {error}"

    def start(self) -> None:
        self.pair.connect(self._workload)
        self.connected = True
        self._idle_pss = pss(self.pair.processes())
        [self._first] = self.pair.caller.run(Caller.time)
        self.pair.caller.run(Caller.check)

    def time(self, plan: Plan, last: bool) -> None:
        if "median_us" in self.row:
            return
        processes = self.pair.processes()
        deadline = monotonic() + _SETTLE_LIMIT
        self.pair.caller.run(Caller.warm)
        size, steady = pss(processes), False
        while not steady:
            before = cpu_seconds(processes)
            if plan.hertz:
                durations = self.pair.caller.run(Caller.pace, plan.seconds, plan.hertz)
            else:
                durations = self.pair.caller.run(Caller.time, plan.seconds, 2)
            after = cpu_seconds(processes)
            # Filling a store with new pages is slow but even, so it can pass for steady. Calls
            # during which memory still grew count as more warming.
            bound, size = size + MIB + self._workload.request.nbytes / 2, pss(processes)
            steady = size < bound or monotonic() > deadline
        self._durations += durations
        self._cpu += sum(after[pid] - before[pid] for pid in after)
        if last or min(self._durations) > _SLOW:
            self._finish()

    def stop(self) -> None:
        self.pair.disconnect()

    def _finish(self) -> None:
        peak = peak_pss(self.pair.processes(), partial(self.pair.caller.run, Caller.check))
        median, p99 = np.percentile(self._durations, [50, 99])
        self.row |= {
            "median_us": 1e6 * float(median),
            "p99_us": 1e6 * float(p99),
            "cpu_us": 1e6 * self._cpu / len(self._durations),
            "first_call_us": 1e6 * self._first,
            "peak_mib": peak / MIB,
            "added_mib": (peak - self._idle_pss) / MIB,
            "calls": len(self._durations),
        }


def compare(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> list[Row]:
    """A row for each contender at each workload. One that cannot start is tried only once."""
    rows: list[Row] = []
    pairs: dict[str, Pair] = {}
    skipped: set[str] = set()
    with ExitStack() as stack:
        for workload in workloads:
            print(f"timing {workload.name}", file=sys.stderr)
            trials = []
            for contender in contenders:
                name = contender.name
                if name in skipped or workload.framework not in contender.frameworks:
                    continue
                new = name not in pairs
                if new or pairs[name].closed:
                    pairs[name] = stack.enter_context(closing(Pair(contender)))
                trials.append(trial := _Trial(pairs[name], workload))
                trial.take_turn(_Trial.start)
                if new and not trial.connected:
                    skipped.add(name)
            for rounds_left in reversed(range(plan.rounds)):
                for trial in trials:
                    trial.take_turn(_Trial.time, plan, not rounds_left)
            with ThreadPoolExecutor() as pool:  # Some servers take seconds to stop.
                list(pool.map(lambda trial: trial.take_turn(_Trial.stop), trials))
            rows += [trial.row for trial in trials]
    return rows

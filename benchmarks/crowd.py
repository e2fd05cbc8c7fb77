"""Calls a second from many client processes together, and from one of them alone."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median
from time import perf_counter

from .caller import Caller
from .contenders import Contender
from .pair import Pair
from .report import Row
from .timing import Plan
from .worker import Worker, WorkerError
from .workloads import Workload

_LEAD = 0.15  # Seconds of calls before the counting starts, in which every client gets going.


def compare_crowd(
    contender: Contender, workloads: list[Workload], plan: Plan, clients: int
) -> Iterator[Row]:
    if not workloads:
        return
    with closing(Pair(contender, clients)) as pair:
        for workload in workloads:
            print(f"timing {workload.name} from {clients} clients", file=sys.stderr)
            row: Row = {"workload": workload.name, "contender": contender.name}
            try:
                row |= _take_turns(pair, workload, plan)
            except WorkerError as error:
                yield row | {"note": f"failed: {error}"}
                return
            yield row


def _take_turns(pair: Pair, workload: Workload, plan: Plan) -> Row:
    pair.connect(workload)
    rates = [
        [_rate(callers, 2 * plan.seconds) for callers in ([pair.caller], pair.callers)]
        for _ in range(plan.rounds)
    ]
    for caller in pair.callers:
        caller.run(Caller.check)
    pair.disconnect()
    alone, together = map(median, zip(*rates, strict=True))
    return {"alone": alone, "together": together}


def _rate(callers: list[Worker], seconds: float) -> float:
    with ThreadPoolExecutor(len(callers)) as pool:
        list(pool.map(lambda caller: caller.run(Caller.warm), callers))
        start = perf_counter() + _LEAD
        counts = pool.map(lambda caller: caller.run(Caller.count, start, start + seconds), callers)
        return sum(counts) / seconds

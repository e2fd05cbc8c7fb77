"""Sizes in between, and on both sides of each threshold."""

from collections.abc import Iterator

from ..contenders import Contender
from ..report import Table, timing_tables
from ..timing import Plan, compare
from ..workloads import Workload

CONTENDERS = ("tensorwire", "pyzmq-ipc", "torch-rpc-default", "floor")
SIZES = ("16KiB", "63KiB", "65KiB", "200KiB", "2MiB", "5MiB", "64MiB")


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    # A cliff is large, so short turns show it.
    brief = Plan(plan.rounds, seconds=min(plan.seconds, 0.05))
    yield from timing_tables("cliffs", compare(contenders, workloads, brief))

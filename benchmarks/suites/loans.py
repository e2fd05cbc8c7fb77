"""A loan each way, beside the same-host peers with their ordinary arrays."""

from collections.abc import Iterator

from ..contenders import Contender, named, rivals
from ..report import Table, timing_tables
from ..targets import judge
from ..timing import Plan, compare
from ..workloads import Workload

_OURS = "tensorwire-shm"
_PEERS = rivals(_OURS, "numpy")
_TARGETS = {"588KiB": 5, "16MiB": 10, "256MiB": 10}

CONTENDERS = (_OURS, *_PEERS)
SIZES = tuple(_TARGETS)


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    lenders = [contender.variant("loans") for contender in named(contenders, _OURS)]
    rows = compare([*lenders, *contenders], workloads, plan)
    yield from timing_tables("loans", rows)
    title = "Loans: targets (the fastest peer's median divided by ours)"
    yield Table("loans_targets", title, list(judge(rows, f"{_OURS}-loans", _PEERS, _TARGETS)))

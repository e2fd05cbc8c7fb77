"""Publishing weights to a worker beside Ray, readers' memory, and put and get."""

from collections.abc import Iterator
from dataclasses import replace

from ..contenders import Contender, named
from ..report import Table, timing_tables
from ..storage import time_put_and_get, weigh_readers
from ..targets import judge, result
from ..timing import Plan, compare
from ..workloads import Weights, Workload, receipt

_OURS = "tensorwire-shm"
_TARGETS = {"resnet50": 1.5, "resnet50-torch": 8}
_SHARED = "1GiB"

CONTENDERS = (_OURS, "ray")
SIZES = (*_TARGETS, _SHARED, "2000x64KiB", "4GiB")

_READERS = 4
_LIMIT_PERCENT = 10.0


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    stores = [contender.variant("store") for contender in named(contenders, _OURS)]
    models = [workload for workload in workloads if isinstance(workload.request, Weights)]
    yield from _publishing([*stores, *_ray_stores(contenders)], models, plan)
    others = [workload for workload in workloads if not isinstance(workload.request, Weights)]
    for store in stores:
        yield _sharing(store, [workload for workload in others if workload.name == _SHARED])
        timed = [workload for workload in others if workload.name != _SHARED]
        rows = [time_put_and_get(store, workload, plan.rounds) for workload in timed]
        yield Table("store_times", "Store: put and get", rows)


def _ray_stores(contenders: list[Contender]) -> Iterator[Contender]:
    for ray in named(contenders, "ray"):
        yield ray.variant("store", zero_copy=False)
        tuned = ray.variant("store", zero_copy=True)
        yield replace(tuned, name="ray-store-zero-copy", frameworks=("torch",))


def _publishing(stores: list[Contender], models: list[Workload], plan: Plan) -> Iterator[Table]:
    # With two versions in turn, a model that was not loaded fails the check.
    changing = [Workload(m.name, Weights(m.framework, versions=2), receipt()) for m in models]
    rows = compare(stores, changing, plan)
    yield from timing_tables("store", rows)
    verdicts = [
        *judge(rows, f"{_OURS}-store", ["ray-store"], _TARGETS),
        *judge(rows, f"{_OURS}-store", ["ray-store-zero-copy"], dict.fromkeys(_TARGETS)),
    ]
    yield Table("store_targets", "Store: publishing weights and loading them in a worker", verdicts)


def _sharing(store: Contender, workloads: list[Workload]) -> Table:
    rows = [weigh_readers(store, workload, _READERS) for workload in workloads]
    for row in rows:
        if "added_percent" in row:
            met = row["added_percent"] < _LIMIT_PERCENT
            row |= {"limit_percent": _LIMIT_PERCENT, "result": result(met)}
    return Table("store_readers", f"Store: the memory that {_READERS} readers add", rows)

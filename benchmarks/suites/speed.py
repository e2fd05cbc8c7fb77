"""Four sizes and ResNet-50's weights, beside every peer, against the targets."""

from collections.abc import Iterator

from .. import contenders as table
from ..contenders import LANES, TARGET_SIZES, Contender
from ..report import Row, Table, timing_tables
from ..targets import judge
from ..timing import Plan, compare
from ..workloads import Workload

CONTENDERS = tuple(c.name for c in table.CONTENDERS if c.module not in ("iceoryx2", "websockets"))
SIZES = (*TARGET_SIZES, "resnet50-torch")

_CLOSE_UP = "588KiB"


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    rows = compare(contenders, workloads, plan)
    yield from timing_tables("speed", rows)
    close_up = [
        {key: value for key, value in row.items() if key != "workload"}
        for row in rows
        if row["workload"] == _CLOSE_UP and "median_us" in row
    ]
    yield Table("speed_close_up", f"Speed: tail, CPU time and memory at {_CLOSE_UP}", close_up)
    title = "Speed: targets (the fastest peer's median divided by ours)"
    yield Table("speed_targets", title, list(_judge(workloads, rows)))


def _judge(workloads: list[Workload], rows: list[Row]) -> Iterator[Row]:
    for name, lane in LANES.items():
        targets = dict(zip(TARGET_SIZES, lane.targets, strict=True))
        for workload in workloads:
            if target := targets.get(workload.name.replace("resnet50-torch", "resnet50")):
                rivals = table.rivals(name, workload.framework)
                yield from judge(rows, name, rivals, {workload.name: target})

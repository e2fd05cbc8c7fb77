"""Four sizes and ResNet-50's weights, beside every peer, against the targets."""

from collections.abc import Iterator

from .. import contenders as table
from ..contenders import LANES, TARGET_SIZES, Contender
from ..report import Row, Table, medians, timing_tables
from ..timing import Plan, compare
from ..workloads import Workload

CONTENDERS = tuple(contender.name for contender in table.CONTENDERS)
SIZES = (*TARGET_SIZES, "resnet50-torch")


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    rows = compare(contenders, workloads, plan)
    yield from timing_tables("speed", rows)
    title = "Speed: targets (the fastest peer's median divided by ours)"
    yield Table("speed_targets", title, list(_judge(workloads, medians(rows))))


def _judge(workloads: list[Workload], times: dict[str, dict[str, float]]) -> Iterator[Row]:
    for name, lane in LANES.items():
        targets = dict(zip(TARGET_SIZES, lane.targets, strict=True))
        for workload in workloads:
            found = times.get(workload.name, {})
            target = targets.get(workload.name.replace("resnet50-torch", "resnet50"))
            rivals = table.rivals(name, workload.framework)
            ran = [rival for rival in rivals if rival in found]
            if target is None or name not in found or not ran:
                continue
            peer = min(ran, key=found.__getitem__)
            ratio = found[peer] / found[name]
            absent = ", ".join(rival for rival in rivals if rival not in ran)
            yield {
                "contender": name,
                "workload": workload.name,
                "ours_us": found[name],
                "peer": peer,
                "peer_us": found[peer],
                "ratio": ratio,
                "target": float(target),
                "result": "met" if ratio >= target else "missed",
            } | ({"note": f"without {absent}"} if absent else {})

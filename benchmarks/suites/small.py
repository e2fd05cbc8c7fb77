"""Calls under 1 MiB beside iceoryx2, and a robot's call at a pace, beside a model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..contenders import Contender, named
from ..model import Model
from ..report import Row, Table, detail_tables, timing_tables
from ..targets import judge
from ..timing import Plan, compare
from ..workloads import Workload

_SHM, _TCP = "tensorwire-shm", "tensorwire-tcp"

CONTENDERS = (_SHM, _TCP, "pyzmq-ipc", "pyzmq-tcp", "iceoryx2", "websockets")
SIZES = ("1KiB", "70000B", "588KiB", "robot")

_HERTZ = 1 / 0.015
_PACED_SECONDS = 1.5
# Each has one of ours, its rivals, and the fastest one's median over ours at each size.
_TARGETS = (
    (_SHM, ["iceoryx2", "pyzmq-ipc"], {"1KiB": 2, "70000B": 2, "588KiB": 1.5}),
    (_SHM, ["pyzmq-ipc"], {"1KiB": 3, "70000B": 3, "588KiB": 3}),
    (f"{_SHM}-loans", ["iceoryx2-loans"], {"588KiB": 1.5}),
    (_TCP, ["pyzmq-tcp", "websockets"], {"1KiB": 2.5, "70000B": 2, "588KiB": 1.5}),
)
_PACED_TARGETS = (
    (_SHM, ["pyzmq-ipc-pickle"], {"robot": 2}),
    (_TCP, ["pyzmq-tcp-pickle", "websockets"], {"robot": 1.5}),
)


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    lenders = [contender.variant("loans") for contender in named(contenders, _SHM)]
    rows = compare([*contenders, *lenders], [w for w in workloads if w.name != "robot"], plan)
    yield from timing_tables("small", rows)
    verdicts = [row for target in _TARGETS for row in judge(rows, *target)]

    paced = _pace(contenders, [w for w in workloads if w.name == "robot"], plan)
    yield from detail_tables("robot", paced)
    shown = ("contender", "median_us", "p99_us")
    brief = [{key: row[key] for key in shown} for row in paced if "median_us" in row]
    yield Table("robot_paced", "A robot's call every 15 ms, less the model's own time", brief)
    verdicts += [row for target in _PACED_TARGETS for row in judge(paced, *target)]
    title = "Small calls: targets (the fastest peer's median divided by ours)"
    yield Table("small_targets", title, verdicts)


def _pace(contenders: list[Contender], robots: list[Workload], plan: Plan) -> list[Row]:
    pickling = [each.variant("pickle") for each in named(contenders, "pyzmq-ipc", "pyzmq-tcp")]
    describing = [*named(contenders, _SHM, _TCP, "websockets"), *pickling]
    with TemporaryDirectory() as folder:
        beside_a_model = [replace(robot, model=Model(Path(folder))) for robot in robots]
        paced = replace(plan, seconds=_PACED_SECONDS, hertz=_HERTZ)
        return compare(describing, beside_a_model, paced)

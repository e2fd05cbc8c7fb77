"""Every lane and interface on odd inputs, ranked by its distance from the best peer."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from statistics import median

from ..caller import Caller
from ..contenders import Contender, named
from ..objects import OBJECTS
from ..pair import Pair
from ..report import Row, Table, detail_tables
from ..targets import judge
from ..timing import Plan, compare
from ..workloads import Workload

_ARRAYS = ("1001B", "70001B", "3333333B")
SIZES = (
    *(*_ARRAYS, "16KiB-varying", "2MiB-varying", "2MiB-strided", "2MiB-transposed", "robot"),
    *("1001B-torch", "3333333B-torch", "1001B-jax", "3333333B-jax"),
    *("10000x64B", "10000x64B-torch", *OBJECTS),
)
# Each lane's peers. The first also serves for asyncio.
_RIVALS = {
    "tensorwire-shm": ("pyzmq-ipc", "pyzmq-ipc-pickle", "torch-rpc-default", "ray"),
    "tensorwire-tcp": ("pyzmq-tcp", "pyzmq-tcp-pickle"),
    "tensorwire-grpc": ("grpcio", "grpcio-pickle"),
}
_VARIANTS = {
    "aio": {ours: rivals[0] for ours, rivals in _RIVALS.items()},
    "stream": dict.fromkeys(_RIVALS, "grpcio"),
    "tls": {"tensorwire-tcp": "grpcio", "tensorwire-grpc": "grpcio"},
    "traced": {"tensorwire-shm": "pyzmq-ipc", "tensorwire-tcp": "pyzmq-tcp"},
}
CONTENDERS = (*_RIVALS, *(rival for rivals in _RIVALS.values() for rival in rivals))

_ITEMS = 20
_CONNECTIONS = 7


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    brief = replace(plan, seconds=min(plan.seconds, 0.1))
    arrays = [workload for workload in workloads if workload.name in _ARRAYS]
    pickling = named(contenders, "pyzmq-ipc", "pyzmq-tcp", "grpcio")
    kinds = ("numpy", "torch", "jax", "objects")
    pickling = [replace(peer.variant("pickle"), frameworks=kinds) for peer in pickling]
    robots = [workload for workload in workloads if workload.name == "robot"]
    rows = compare([*contenders, *pickling], [w for w in workloads if w not in robots], brief)
    describing = [c for c in contenders if c.name != "grpcio"]  # It carries only tensors' bytes.
    rows += compare([*describing, *pickling], robots, brief)
    verdicts = list(_judge(rows, _RIVALS))
    for kind, pairs in _VARIANTS.items():
        options = {"items": _ITEMS} if kind == "stream" else {}
        varied = [c.variant(kind, **options) for c in named(contenders, *pairs, *pairs.values())]
        rows += (found := compare(varied, arrays, brief))
        verdicts += _judge(found, {f"{a}-{kind}": (f"{b}-{kind}",) for a, b in pairs.items()})
    firsts = [c for c in contenders if c.name != "ray"]  # Its cluster takes seconds to start.
    found = [row for contender in firsts for row in _first_calls(contender, arrays)]
    verdicts += _judge(found, {ours: rivals[:3] for ours, rivals in _RIVALS.items()})
    yield from detail_tables("surface", rows + found)
    verdicts.sort(key=lambda verdict: verdict["ratio"])
    yield Table("surface_ranks", "Surface: the best peer's median over ours, worst first", verdicts)


def _judge(rows: list[Row], rivals: dict[str, tuple[str, ...]]) -> Iterator[Row]:
    for ours, theirs in rivals.items():
        for verdict in judge(rows, ours, theirs, dict.fromkeys(row["workload"] for row in rows)):
            verdict.pop("note", None)  # Not every peer can carry every value.
            yield verdict


def _first_calls(contender: Contender, workloads: list[Workload]) -> Iterator[Row]:
    """On a new connection to a new server, in processes that have made calls before."""
    with closing(Pair(contender)) as pair:
        for workload in workloads:
            seconds = []
            for _ in range(_CONNECTIONS):
                pair.connect(workload)
                seconds += pair.caller.run(Caller.time)
                pair.disconnect()
            name = f"{workload.name}, first call"
            yield {
                "workload": name,
                "contender": contender.name,
                "median_us": 1e6 * median(seconds),
            }

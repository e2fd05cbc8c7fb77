"""CUDA tensors, beside a torch.multiprocessing queue and grpcio. Runs only when named."""

from collections.abc import Iterator
from importlib import import_module

from ..contenders import Contender
from ..report import Table, timing_tables
from ..targets import judge
from ..timing import Plan, compare
from ..workloads import Workload

_OURS = "tensorwire-shm"
_TARGETS = {
    "torch-queue": {"300x320KiB-cuda": 2, "16MiB-cuda": 1},
    "grpcio": {"256MiB-cuda": 20},
}

CONTENDERS = (_OURS, *_TARGETS, "floor")
SIZES = tuple(size for targets in _TARGETS.values() for size in targets)


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    if reason := _why_not():
        yield Table("gpu_notes", "GPU: not timed", [{"note": f"skipped: {reason}"}])
        return
    # These keep to loopback by themselves, so this suite needs no network namespace.
    rows = compare([c for c in contenders if "cuda" in c.frameworks], workloads, plan)
    yield from timing_tables("gpu", rows)
    verdicts = [row for peer, goal in _TARGETS.items() for row in judge(rows, _OURS, [peer], goal)]
    name = import_module("torch").cuda.get_device_name()
    yield Table("gpu_targets", f"GPU: targets, on {name} (the peer's median over ours)", verdicts)


def _why_not() -> str:
    try:
        import_module("cupy")
        torch = import_module("torch")
    except ImportError as error:
        return f"needs CuPy and PyTorch with CUDA: {' '.join(str(error).split())}"
    return "" if torch.cuda.is_available() else "PyTorch finds no CUDA device"

"""Who takes part, and what each lane must reach.

A contender's module is imported only in its own processes. It has two context managers:

- `serve(workload, **options)` runs in the handler's process, and yields an address. A module
  that needs no such process leaves it out.
- `connect(address, workload, **options)` runs in the caller's, and yields a `Call`, or a
  `Caller` of its own.

Each process has a temporary folder of its own, which is removed after it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, NamedTuple

from ..workloads import Workload

Call = Callable[[Any], Any]

TRITON_VENV = "BENCHMARKS_TRITON_VENV"


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    group: str
    options: dict[str, Any] = field(default_factory=dict)
    frameworks: tuple[str, ...] = ("numpy",)

    def variant(self, kind: str, **options: Any) -> "Contender":
        """The same library used in another way, which the module `{module}_{kind}` has."""
        name, module = f"{self.name}-{kind}", f"{self.module}_{kind}"
        return replace(self, name=name, module=module, options=self.options | options)

    def serve(self, workload: Workload) -> AbstractContextManager[str]:
        serve = getattr(import_module(f".{self.module}", __name__), "serve", None)
        return serve(workload, **self.options) if serve else nullcontext("")

    def connect(self, address: str, workload: Workload) -> AbstractContextManager[Call]:
        return import_module(f".{self.module}", __name__).connect(address, workload, **self.options)


class Lane(NamedTuple):
    lane: str
    against: tuple[str, ...]  # Groups of peers. The lane is shown in the first.
    targets: tuple[float | None, ...]  # The fastest one's median over ours, at TARGET_SIZES.


TARGET_SIZES = ("1KiB", "588KiB", "16MiB", "256MiB", "resnet50")
LANES = {
    "tensorwire-shm": Lane("shm", ("host",), (3, 4, 2, 1.1, 2)),
    "tensorwire-tcp": Lane("tcp", ("tcp", "grpc"), (3, 2, 1, 2, 1.5)),
    "tensorwire-grpc": Lane("grpc", ("grpc",), (0.9, 2, 3, 6, None)),
}

_TORCH = ("numpy", "torch")
_ALL = ("numpy", "torch", "jax")
_EVERY = (*_ALL, "cuda", "objects")
PEERS = [
    Contender("pyzmq-ipc", "pyzmq", "host", {"transport": "ipc"}, _ALL),
    Contender("torch-rpc-default", "torch_rpc", "host", {"tcp_only": False}, _TORCH),
    Contender("ray", "ray", "host", {}, (*_TORCH, "objects")),
    Contender("triton-shm", "triton", "host", {"shared_memory": True}),
    Contender("pyzmq-tcp", "pyzmq", "tcp", {"transport": "tcp"}, _ALL),
    Contender("torch-rpc-tcp", "torch_rpc", "tcp", {"tcp_only": True}, _TORCH),
    Contender("arrow-flight", "flight", "tcp"),
    Contender("grpcio", "grpcio", "grpc", {}, ("numpy", "cuda")),
    Contender("triton-grpc", "triton", "grpc", {"shared_memory": False}),
]
CONTENDERS = [
    *(
        Contender(name, "tensorwire", row.against[0], {"lane": row.lane}, _EVERY)
        for name, row in LANES.items()
    ),
    *PEERS,
    # Only the suite `small` judges the lanes against these.
    Contender("iceoryx2", "iceoryx2", "reference"),
    Contender("websockets", "websockets", "reference"),
    # Shown, but no lane is judged against them.
    Contender("iceoryx2-spinning", "iceoryx2", "reference", {"spin": True}),
    Contender("iceoryx2-loans", "iceoryx2", "reference", {"loans": True}),
    Contender("pyzmq-bare-ipc", "pyzmq", "reference", {"transport": "ipc", "header": False}),
    Contender("torch-queue", "torch_queue", "reference", {}, ("cuda",)),
    Contender("floor", "floor", "reference", {}, (*_ALL, "cuda")),
]


def named(contenders: list[Contender], *names: str) -> list[Contender]:
    return [contender for contender in contenders if contender.name in names]


def rivals(name: str, framework: str) -> list[str]:
    """The peers that a lane is judged against."""
    return [p.name for p in PEERS if p.group in LANES[name].against and framework in p.frameworks]

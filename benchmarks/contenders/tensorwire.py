"""tensorwire, through its public interface and with its default settings."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorwire as tw

from ..workloads import Handler, Payload, Workload
from . import Call


def serve(
    workload: Workload, lane: str, tls: tw.TLS | None = None, **options: Any
) -> AbstractContextManager[str]:
    handler = Handler(workload)

    def exchange(value: Any) -> Any:
        return handler(value)

    return serving(exchange, tls, **options, **form(workload.request))


@contextmanager
def connect(
    address: str, workload: Workload, lane: str, tls: tw.TLS | None = None, **_: Any
) -> Iterator[Call]:
    options = form(workload.reply)
    with connected(address, lane, tls) as client:
        if workload.framework == "cuda" and lane == "shm" and client.gpu_lane != "cuda-ipc":
            raise RuntimeError(f"GPU tensors would go through the host: {client.explain()}")
        yield lambda value: client.call("exchange", {"value": value}, **options)


@contextmanager
def serving(
    function: Callable[..., Any], tls: tw.TLS | None = None, **options: Any
) -> Iterator[str]:
    server = tw.Server("127.0.0.1:0", tls=tls)
    server.method(function, **options)
    with server:
        yield server.address


@contextmanager
def connected(address: str, lane: str, tls: tw.TLS | None = None) -> Iterator[tw.Client]:
    with tw.connect(address, lane=asked_for(lane), tls=tls) as client:
        require(client, lane)
        yield client


def asked_for(lane: str) -> str:
    """Shared memory must be chosen with no setting."""
    return "auto" if lane == "shm" else lane


def require(client: tw.Client | tw.aio.Client, lane: str) -> None:
    if client.lane != lane:
        raise RuntimeError(f"got the {client.lane} lane, not {lane}: {client.explain()}")


def form(payload: Payload) -> dict[str, Any]:
    """The options with which `payload` is received."""
    framework = "torch" if payload.framework == "cuda" else payload.framework
    return {} if framework in ("numpy", "objects") else {"framework": framework}

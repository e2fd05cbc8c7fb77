"""tensorwire, through its public interface and with its default settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorwire as tw

from ..workloads import Handler, Workload
from . import Call


@contextmanager
def serve(workload: Workload, lane: str) -> Iterator[str]:
    handler = Handler(workload)
    server = tw.Server("127.0.0.1:0")
    options = _options(workload)
    method = server.method(**options) if options else server.method

    @method
    def exchange(value: Any) -> Any:
        return handler(value)

    server.start()
    try:
        yield server.address
    finally:
        server.stop()


@contextmanager
def connect(address: str, workload: Workload, lane: str) -> Iterator[Call]:
    options = _options(workload)
    # Shared memory must be chosen with no setting.
    with tw.connect(address) if lane == "shm" else tw.connect(address, lane=lane) as client:
        if client.lane != lane:
            raise RuntimeError(f"got the {client.lane} lane, not {lane}: {client.explain()}")
        yield lambda value: client.call("exchange", {"value": value}, **options)


def _options(workload: Workload) -> dict[str, Any]:
    return {} if workload.framework == "numpy" else {"framework": workload.framework}

"""tensorwire's store: the caller puts a value, then a third process loads it into its model."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import tensorwire as tw

from ..values import blank_like
from ..worker import Worker
from ..workloads import Handler, Workload
from . import Call
from .tensorwire import connected

_KEY = "weights"


class _Model:
    def __init__(self, client: tw.Client, workload: Workload) -> None:
        self._client = client
        self._handler = Handler(workload)
        self._state = blank_like(workload.request.values()[0])

    def load(self) -> Any:
        self._client.get(_KEY, into=self._state)
        return self._handler(self._state)


@contextmanager
def serve(workload: Workload, lane: str) -> Iterator[str]:
    with tw.Server("127.0.0.1:0", store=tw.Store("8GiB")) as server:
        yield server.address


@contextmanager
def connect(address: str, workload: Workload, lane: str) -> Iterator[Call]:
    with connected(address, lane) as client, closing(Worker()) as worker:
        worker.enter(_open_model, address, workload, lane)

        def publish(weights: Any) -> Any:
            client.put(_KEY, weights)
            return worker.run(_Model.load)

        yield publish


@contextmanager
def _open_model(address: str, workload: Workload, lane: str) -> Iterator[_Model]:
    with connected(address, lane) as client:
        yield _Model(client, workload)

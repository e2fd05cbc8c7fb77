"""tensorwire: a generator method, which yields the reply again and again."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ..values import drain
from ..workloads import Handler, Workload
from . import Call
from .tensorwire import connected, serving


def serve(workload: Workload, lane: str, items: int) -> AbstractContextManager[str]:
    handler = Handler(workload)

    def stream(value: Any) -> Iterator[Any]:
        reply = handler(value)
        for _ in range(items):
            yield reply

    return serving(stream)


@contextmanager
def connect(address: str, workload: Workload, lane: str, items: int) -> Iterator[Call]:
    with connected(address, lane) as client:
        yield lambda value: drain(client.stream("stream", {"value": value}), items)

"""Ray's object store: the caller puts a value, then an actor copies it into its model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..values import blank_like, copy_into
from ..workloads import Handler, Workload
from . import Call
from .ray import cluster, start_actor


class _Model:
    def __init__(self, workload: Workload) -> None:
        self._handler = Handler(workload)
        self._state = blank_like(workload.request.values()[0])

    def load(self, weights: Any) -> Any:
        copy_into(self._state, weights)
        return self._handler(self._state)


@contextmanager
def connect(address: str, workload: Workload, zero_copy: bool) -> Iterator[Call]:
    with cluster(workload, zero_copy) as ray:
        actor = start_actor(ray, _Model, workload)
        # Ray gets a reference that is an argument before it runs the method.
        yield lambda weights: ray.get(actor.load.remote(ray.put(weights)))

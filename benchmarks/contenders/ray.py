"""Ray: a call to an actor, on a local cluster that the caller starts."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ..workloads import Handler, Workload
from . import Call


class _Actor(Handler):
    def exchange(self, value: Any) -> Any:
        return self(value)


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[Call]:
    # Ray's advice for torch tensors, which it otherwise copies through pickle.
    with cluster(workload, zero_copy=True) as ray:
        actor = start_actor(ray, _Actor, workload)
        yield lambda value: ray.get(actor.exchange.remote(value))


def start_actor(ray: ModuleType, kind: type, workload: Workload) -> Any:
    actor = ray.remote(kind).remote(workload)
    ray.get(actor.__ray_ready__.remote())
    return actor


@contextmanager
def cluster(workload: Workload, zero_copy: bool) -> Iterator[ModuleType]:
    """Yields the `ray` module, which nothing may import earlier."""
    # Without this file and these variables, Ray looks up cloud metadata and outside addresses.
    # It reads some of them on import.
    home = tempfile.gettempdir()
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_ZERO_COPY_TORCH_TENSORS=str(int(zero_copy)),
    )
    import ray

    warnings.filterwarnings("ignore", "Zero-copy tensor serialization")
    ray.init(
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        # A small store is soon warm.
        object_store_memory=max(
            1_200_000_000, 2 * (workload.request.nbytes + workload.reply.nbytes)
        ),
        logging_level=logging.ERROR,
        log_to_driver=False,
    )
    try:
        yield ray
    finally:
        ray.shutdown()

"""Ray: a call to an actor, on a local cluster that the caller starts."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..workloads import Handler, Workload
from . import Call


class _Actor(Handler):
    def exchange(self, value: Any) -> Any:
        return self(value)


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[Call]:
    # Without this file and these variables, Ray looks up cloud metadata and outside addresses.
    # It reads some of them on import.
    home = tempfile.gettempdir()
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Ray's advice for torch tensors, which it otherwise copies through pickle.
        RAY_ENABLE_ZERO_COPY_TORCH_TENSORS="1",
    )
    warnings.filterwarnings("ignore", "Zero-copy tensor serialization|The given NumPy array")
    import ray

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
        actor = ray.remote(_Actor).remote(workload)
        ray.get(actor.__ray_ready__.remote())
        yield lambda value: ray.get(actor.exchange.remote(value))
    finally:
        ray.shutdown()

"""PyTorch RPC: `rpc_sync` with torch tensors, which it carries outside the pickle."""

import os
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any

from torch.distributed import rpc

from ..values import convert
from ..workloads import Handler, Strided, Workload
from . import Call

_handler: Call | None = None


@contextmanager
def serve(workload: Workload, tcp_only: bool) -> Iterator[str]:
    global _handler
    handler = Handler(workload)

    def handle(value: Any) -> Any:
        return _outgoing(handler(convert(value, workload.framework)), workload)

    _handler = handle
    address = f"file://{tempfile.gettempdir()}/{uuid.uuid4().hex}"

    def answer() -> None:
        _join("handler", 1, address, tcp_only)
        rpc.shutdown()  # Serves until the caller shuts down too.

    thread = Thread(target=answer, daemon=True)
    thread.start()
    try:
        yield address
    finally:
        thread.join(5)
        _handler = None


@contextmanager
def connect(address: str, workload: Workload, tcp_only: bool) -> Iterator[Call]:
    _join("caller", 0, address, tcp_only)
    try:
        yield lambda value: convert(
            rpc.rpc_sync("handler", _exchange, (_outgoing(value, workload),)), workload.framework
        )
    finally:
        rpc.shutdown()


def _exchange(value: Any) -> Any:
    return _handler(value)


def _outgoing(value: Any, workload: Workload) -> Any:
    if isinstance(workload.request, Strided):
        value = value.copy()  # Or the gaps would be sent too.
    return convert(value, "torch")


def _join(name: str, rank: int, address: str, tcp_only: bool) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    warnings.filterwarnings("ignore", "You are using a Backend")  # From inside init_rpc.
    only = {"_transports": ["uv"], "_channels": ["basic"]} if tcp_only else {}
    # The handler's wait for shutdown must outlast the turns of all the other contenders.
    options = rpc.TensorPipeRpcBackendOptions(init_method=address, rpc_timeout=3600, **only)
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)

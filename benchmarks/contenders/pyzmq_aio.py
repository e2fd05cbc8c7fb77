"""`zmq.asyncio`, calling the same server as the blocking socket, with one array each way."""

import json
from asyncio import Runner
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import zmq.asyncio

from ..caller import AsyncCaller
from ..workloads import Workload
from .pyzmq import layout_of, serve

__all__ = ["connect", "serve"]


@contextmanager
def connect(address: str, workload: Workload, transport: str) -> Iterator[AsyncCaller]:
    with Runner() as runner, zmq.asyncio.Context() as context, context.socket(zmq.REQ) as socket:
        socket.linger = 0
        socket.connect(address)

        async def call(array: np.ndarray) -> np.ndarray:
            # Here the multipart calls save a future each way.
            header = json.dumps(layout_of(array)).encode()
            await socket.send_multipart([header, array.ravel()], copy=False)
            layout, frame = await socket.recv_multipart(copy=False)
            return np.ndarray(*json.loads(layout.bytes), frame)

        yield AsyncCaller(call, workload, runner)

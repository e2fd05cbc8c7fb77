"""websockets with msgpack, as robot policy servers such as openpi's use them.

The server runs in asyncio and the client blocks. Neither compresses.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any

import msgpack
import numpy as np
from websockets.asyncio import server
from websockets.sync import client

from ..workloads import Handler, Workload
from . import Call

_OPTIONS: dict[str, Any] = {"compression": None, "max_size": None, "ping_interval": None}


def _describe(array: np.ndarray) -> dict[bytes, Any]:
    return {b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _rebuild(fields: dict[Any, Any]) -> Any:
    if b"data" not in fields:
        return fields
    return np.ndarray(fields[b"shape"], fields[b"dtype"], fields[b"data"])


@contextmanager
def serve(workload: Workload) -> Iterator[str]:
    handler, pack = Handler(workload), msgpack.Packer(default=_describe).pack

    async def answer(connection: server.ServerConnection) -> None:
        async for data in connection:
            await connection.send(pack(handler(msgpack.unpackb(data, object_hook=_rebuild))))

    async def listen() -> server.Server:
        return await server.serve(answer, "127.0.0.1", 0, **_OPTIONS)

    with asyncio.Runner() as runner:
        listener, loop = runner.run(listen()), runner.get_loop()
        (thread := Thread(target=loop.run_until_complete, args=[listener.wait_closed()])).start()
        try:
            yield f"ws://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(listener.close)
            thread.join()


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[Call]:
    pack = msgpack.Packer(default=_describe).pack
    with client.connect(address, proxy=None, **_OPTIONS) as connection:

        def call(value: Any) -> Any:
            connection.send(pack(value))
            return msgpack.unpackb(connection.recv(), object_hook=_rebuild)

        yield call

"""`grpc.aio`, calling the same server as the blocking stub."""

from asyncio import Runner
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from ..caller import AsyncCaller
from ..workloads import Workload
from .grpcio import OPTIONS, bind, message, serve

__all__ = ["connect", "serve"]


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[AsyncCaller]:
    async def open_channel() -> grpc.aio.Channel:
        channel = grpc.aio.insecure_channel(address, OPTIONS)
        await channel.channel_ready()
        return channel

    async def call(value: Any) -> Any:
        return workload.reply.unpack((await exchange(message(value))).value)

    with Runner() as runner:
        channel = runner.run(open_channel())
        exchange = bind(channel, "unary_unary")
        try:
            yield AsyncCaller(call, workload, runner)
        finally:
            runner.run(channel.close())

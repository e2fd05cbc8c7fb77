"""tensorwire's asyncio client, calling the same server as the blocking one."""

from asyncio import Runner
from collections.abc import Iterator
from contextlib import contextmanager

import tensorwire as tw

from ..caller import AsyncCaller
from ..workloads import Workload
from .tensorwire import asked_for, form, require, serve

__all__ = ["connect", "serve"]


@contextmanager
def connect(address: str, workload: Workload, lane: str) -> Iterator[AsyncCaller]:
    async def open_client() -> tw.aio.Client:
        return await tw.aio.connect(address, lane=asked_for(lane), **form(workload.reply))

    with Runner() as runner:
        client = runner.run(open_client())
        try:
            require(client, lane)
            yield AsyncCaller(
                lambda value: client.call("exchange", {"value": value}), workload, runner
            )
        finally:
            runner.run(client.close())

"""Every way to reach a store, behind one blocking interface."""

import asyncio

import pytest
import tensorwire as tw
from tensorwire.client.lanes import LANES


class _ThroughAsyncio:
    def __init__(self, address, lane):
        self._address, self._lane = address, lane

    def __getattr__(self, operation):
        async def run(*arguments, **options):
            async with tw.aio.connect(self._address, lane=self._lane) as client:
                return await getattr(client, operation)(*arguments, **options)

        return lambda *arguments, **options: asyncio.run(run(*arguments, **options))


@pytest.fixture(params=[*LANES, *(f"aio {lane}" for lane in LANES), "in process"])
def any_store(request, server):
    if request.param == "in process":
        yield tw.Store("1GiB")
    elif request.param in LANES:
        with tw.connect(server.address, lane=request.param) as client:
            yield client
    else:
        yield _ThroughAsyncio(server.address, request.param.removeprefix("aio "))

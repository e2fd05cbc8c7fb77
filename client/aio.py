"""The asyncio client."""

import asyncio
from collections.abc import Generator
from typing import Any, Self, Unpack

from ..transport import builtin
from ..transport.address import DEFAULT
from ..transport.builtin import expect
from ..transport.interrupts import insist
from ..transport.waits import outcome, outlast
from ..transport.workers import WORKERS, run_by
from . import store
from .aio_streams import AsyncDuplex, AsyncResults, admit, complete, off_loop, start
from .aio_watch import AsyncWatch
from .base import BaseClient, client_arguments
from .call import DUPLEX, STREAM, UNARY, Call, Inputs, Options
from .settings import Addresses, ConnectOptions


class Client(BaseClient):
    """Made by `connect`. It has the blocking client's methods, for one event loop at a time."""

    async def call(self, method: str, inputs: Inputs = None, **options: Unpack[Options]) -> Any:
        """Run a method with `inputs` as its keyword arguments, and return its result."""
        return await self._complete(self._new_call(UNARY, method, inputs, options))

    async def _complete(self, call: Call) -> Any:
        return await complete(call, self._admission)

    async def submit(
        self, method: str, inputs: Inputs = None, **options: Unpack[Options]
    ) -> asyncio.Task[Any]:
        """Send a call, and return a task for its result. The inputs may then be overwritten."""
        call = self._new_call(UNARY, method, inputs, options)
        call.outlives_inputs = True
        try:
            await admit(call, self._admission)
            await start(call)
            call.let_go()
            task = asyncio.create_task(complete(call))
            # A task that is cancelled before it begins runs none of its code.
            task.add_done_callback(lambda _: call.close())
            return task
        except BaseException:
            insist(call.close)
            raise

    def stream(
        self, method: str, inputs: Inputs = None, **options: Unpack[Options]
    ) -> AsyncResults:
        """Run a generator method. Iterate over its items with `async for`."""
        return AsyncResults(self._new_call(STREAM, method, inputs, options))

    def duplex(self, method: str, inputs: Inputs = None, **options: Unpack[Options]) -> AsyncDuplex:
        """Open a two-way method. `inputs` are its other arguments."""
        return AsyncDuplex(self._new_call(DUPLEX, method, inputs, options))

    async def _ask_store(self, method: str, inputs: Inputs, timeout: float | None) -> Any:
        return await self._complete(self._store_call(UNARY, method, inputs, {"timeout": timeout}))

    async def put(
        self, key: str, value: Any, timeout: float | None = None, *, version: int | None = None
    ) -> int:
        """Store a value, or an iterator of (name, tensor), atomically. Gives its version.

        `version` must be above the key's newest. Without it, the store picks one.
        """
        with store.Write(self._abandoned_writes, key, timeout) as write:
            lane = self._endpoint.ready_lane()
            call, step = store.put(self._store_call, lane, write, value, version)
            running = self._complete(call) if step is None else off_loop(call, step)
            return expect(int, await running)

    async def get(self, key: str, **options: Unpack[store.GetOptions]) -> Any:
        """All of one version of a stored value, or what `select` names of it."""
        return await self._complete(store.get(self._store_call, key, options))

    def watch(self, key: str, timeout: float | None = None) -> AsyncWatch:
        """The key's current version once it has one, and then always the newest."""
        return AsyncWatch(self._store_call, key, timeout)

    async def inspect(
        self, key: str, version: int | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """A version's number and size, and the dtype and shape of each of its tensors."""
        return expect(
            dict, await self._ask_store(builtin.INSPECT, {"key": key, "version": version}, timeout)
        )

    async def keys(self, timeout: float | None = None) -> dict[str, dict[str, Any]]:
        """For each key its newest "version", the "nbytes" of that, and all "versions" kept."""
        return expect(dict, await self._ask_store(builtin.KEYS, None, timeout))

    async def delete(self, key: str, timeout: float | None = None) -> None:
        with store.Write(self._abandoned_writes, key, timeout) as write:
            await self._complete(store.delete(self._store_call, write))

    async def describe(self, timeout: float | None = None) -> dict[str, Any]:
        return expect(dict, await self.call(builtin.DESCRIBE, timeout=timeout))

    async def stats(self, timeout: float | None = None) -> dict[str, Any]:
        return expect(dict, await self.call(builtin.STATS, timeout=timeout))

    async def close(self) -> None:
        """Cancel the calls in flight. Tensors that were received stay valid."""
        await outlast(run_by(WORKERS.start_or_run, self._endpoint.close))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Connecting:
    """Await it for the client, or use it in `async with`."""

    def __init__(self, address: Addresses, options: ConnectOptions) -> None:
        self._address, self._options = address, options

    async def __aenter__(self) -> Client:
        making = WORKERS.submit(lambda: Client(*client_arguments(self._address, self._options)))
        await outcome(making)
        self._client = client = making.result()
        connecting = WORKERS.submit(client._connect, self._options.get("wait"))
        try:
            await outcome(connecting)
        except asyncio.CancelledError:
            WORKERS.start_or_run(client._endpoint.close)
            raise
        connecting.result()
        return client

    async def __aexit__(self, *exception: object) -> None:
        await self._client.close()

    def __await__(self) -> Generator[Any, None, Client]:
        return self.__aenter__().__await__()


def connect(address: Addresses = DEFAULT, **options: Unpack[ConnectOptions]) -> Connecting:
    """Connect to a server or to replicas, each on the fastest lane that works."""
    return Connecting(address, options)

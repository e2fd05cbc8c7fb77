"""The blocking client."""

from concurrent.futures import Future
from typing import Any, Self, Unpack

from ..transport import builtin
from ..transport.address import DEFAULT
from ..transport.builtin import expect
from ..transport.interrupts import insist
from ..transport.watch import Watch
from ..transport.workers import clean_up
from . import store
from .base import BaseClient, client_arguments
from .call import DUPLEX, STREAM, UNARY, Call, Inputs, Options
from .futures import CallFuture
from .settings import Addresses, ConnectOptions
from .streams import Duplex, Results
from .watch import RemoteWatch


class Client(BaseClient):
    """Made by `connect`. Threads may share it, and it survives forks, pickling and restarts."""

    def call(self, method: str, inputs: Inputs = None, **options: Unpack[Options]) -> Any:
        """Run a method with `inputs` as its keyword arguments, and return its result."""
        return Call(self._endpoint, self._form, UNARY, method, inputs, options).complete()

    def submit(self, method: str, inputs: Inputs = None, **options: Unpack[Options]) -> Future[Any]:
        """Send a call, and return a future for its result. The inputs may then be overwritten."""
        call = self._new_call(UNARY, method, inputs, options)
        call.outlives_inputs, future = True, CallFuture(call)
        try:
            turn = self._admission.enter(call)
            while turn is not None and not (turn.wait(0.05) or call.deadline.is_over()):
                pass  # If the time is up, `start` says so.
            call.start()
            call.let_go()
            future.start()
            return future
        except BaseException:
            insist(call.close)
            raise

    def stream(self, method: str, inputs: Inputs = None, **options: Unpack[Options]) -> Results:
        """Run a generator method, and iterate over its items."""
        return Results(self._new_call(STREAM, method, inputs, options))._start()

    def duplex(self, method: str, inputs: Inputs = None, **options: Unpack[Options]) -> Duplex:
        """Open a two-way method. `inputs` are its other arguments."""
        return Duplex(self._new_call(DUPLEX, method, inputs, options))._start()

    def _ask_store(self, method: str, inputs: Inputs, timeout: float | None) -> Any:
        return self._store_call(UNARY, method, inputs, {"timeout": timeout}).complete()

    def put(
        self, key: str, value: Any, timeout: float | None = None, *, version: int | None = None
    ) -> int:
        """Store a value, or an iterator of (name, tensor), atomically. Gives its version.

        `version` must be above the key's newest. Without it, the store picks one.
        """
        with store.Write(self._abandoned_writes, key, timeout) as write:
            lane = self._endpoint.ready_lane()
            call, step = store.put(self._store_call, lane, write, value, version)
            return expect(int, (step or call.complete)())

    def get(self, key: str, **options: Unpack[store.GetOptions]) -> Any:
        """All of one version of a stored value, or what `select` names of it."""
        return store.get(self._store_call, key, options).complete()

    def watch(self, key: str, timeout: float | None = None) -> Watch:
        """The key's current version once it has one, and then always the newest."""
        self._store_route.ready_lane()  # It refuses a client of replicas at once.
        return RemoteWatch(self._store_call, key, timeout)

    def inspect(
        self, key: str, version: int | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """A version's number and size, and the dtype and shape of each of its tensors."""
        return expect(
            dict, self._ask_store(builtin.INSPECT, {"key": key, "version": version}, timeout)
        )

    def keys(self, timeout: float | None = None) -> dict[str, dict[str, Any]]:
        """For each key its newest "version", the "nbytes" of that, and all "versions" kept."""
        return expect(dict, self._ask_store(builtin.KEYS, None, timeout))

    def delete(self, key: str, timeout: float | None = None) -> None:
        with store.Write(self._abandoned_writes, key, timeout) as write:
            store.delete(self._store_call, write).complete()

    def describe(self, timeout: float | None = None) -> dict[str, Any]:
        """The server's "methods", "limits", "versions" and "info"."""
        return expect(dict, self.call(builtin.DESCRIBE, timeout=timeout))

    def stats(self, timeout: float | None = None) -> dict[str, Any]:
        """The server's memory: its "pools", and what it holds for each of its shm "peers"."""
        return expect(dict, self.call(builtin.STATS, timeout=timeout))

    def close(self) -> None:
        """Cancel the calls in flight. Tensors that were received stay valid."""
        clean_up(self._endpoint.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(address: Addresses = DEFAULT, **options: Unpack[ConnectOptions]) -> Client:
    """Connect to a server, on the fastest lane that works.

    A list of addresses, or a name that has several, stands for replicas that share the calls.
    """
    client = Client(*client_arguments(address, options))
    client._connect(options.get("wait"))
    return client

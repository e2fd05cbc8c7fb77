"""What tensorwire's store costs by itself: the time of put and get, and its readers' memory."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import median
from time import perf_counter
from typing import Any

from .caller import WrongResultError
from .contenders import Contender
from .report import Row
from .usage import MIB, private_and_all_shared
from .values import checksum, touch
from .worker import Worker, WorkerError
from .workloads import Workload

_KEY = "value"


class _User:
    """A client of the store, in a process of its own."""

    def __init__(self, client: Any, workload: Workload) -> None:
        self._client = client
        self._payload = workload.request
        self._value: Any = None

    def put(self) -> float:
        if self._value is None:
            self._value = self._payload.values()[0]
        start = perf_counter()
        self._client.put(_KEY, self._value)
        return perf_counter() - start

    def get(self) -> tuple[float, float]:
        """The time to get the value, and that with a byte of every page read. It is kept."""
        start = perf_counter()
        self._value = self._client.get(_KEY)
        got = perf_counter()
        pages = touch(self._value)
        read = perf_counter()
        if pages != self._payload.expected[0][0]:
            raise WrongResultError("get gave a wrong result")
        return got - start, read - start

    def check(self) -> None:
        if checksum(self._value) != self._payload.expected[0][1]:
            raise WrongResultError("get gave a wrong result")

    def delete(self) -> None:
        """Let go first: the store then hears that this memory is free before the next put."""
        self._value = None
        self._client.delete(_KEY)


def time_put_and_get(store: Contender, workload: Workload, repeats: int) -> Row:
    def measure(server: Worker, writer: Worker, reader: Worker) -> Row:
        samples = []
        for repeat in range(1 + repeats):
            samples.append((writer.run(_User.put), *reader.run(_User.get)))
            if repeat == repeats:
                reader.run(_User.check)
            reader.run(_User.delete)  # Two versions of a large value would double the memory.
        put, get, read = (1e3 * median(column) for column in zip(*samples[1:], strict=True))
        first = 1e3 * samples[0][0]
        return {"first_put_ms": first, "put_ms": put, "get_ms": get, "get_and_read_ms": read}

    return _run(measure, store, workload, users=2)


def weigh_readers(store: Contender, workload: Workload, readers: int) -> Row:
    def measure(server: Worker, writer: Worker, *others: Worker) -> Row:
        processes = [each for worker in (server, writer, *others) for each in worker.processes()]
        writer.run(_User.put)
        before = private_and_all_shared(processes)
        for reader in others:
            reader.run(_User.get)
        added = private_and_all_shared(processes) - before
        others[0].run(_User.check)
        return {"added_mib": added / MIB, "added_percent": 100 * added / workload.request.nbytes}

    return _run(measure, store, workload, users=1 + readers)


def _run(measure: Callable[..., Row], store: Contender, workload: Workload, users: int) -> Row:
    print(f"storing {workload.name}", file=sys.stderr)
    workload.prepare()
    with ExitStack() as stack:
        server, *clients = (stack.enter_context(closing(Worker())) for _ in range(1 + users))
        try:
            server.enter(store.serve, workload)
            for client in clients:
                client.enter(_open_user, server.run(str), workload, store.options["lane"])
            return {"value": workload.name} | measure(server, *clients)
        except WorkerError as error:
            return {"value": workload.name, "note": f"failed: {error}"}


@contextmanager
def _open_user(address: str, workload: Workload, lane: str) -> Iterator[_User]:
    from .contenders.tensorwire import connected

    with connected(address, lane) as client:
        yield _User(client, workload)

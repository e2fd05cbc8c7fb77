"""A client of the soak: threads and asyncio tasks, which share a connection on every path.

The main thread shares the connections of the other threads, and is often interrupted.
"""

import asyncio
import itertools
import os
import sys
import threading
import time
import traceback
from random import Random

import tensorwire as tw
from tensorwire.client import push
from tensorwire.client.lanes import LANES

from ..harness import eventually
from .certificates import SECURITIES, tls_of
from .interrupts import Interrupts
from .ledger import MAYBE_RAN, NEVER_RAN, OPEN, SERVERS
from .member import PATIENCE, Member
from .operations import ON_ONE_SERVER, WEIGHTS, Operation, outcome
from .versions import Versions

KINDS = list(WEIGHTS)
TARGETS = (*SERVERS, "replicas")
PATHS = list(itertools.product(("threads", "asyncio", "main"), LANES, SECURITIES, TARGETS))

_CONNECT = {"threads": tw.connect, "asyncio": tw.aio.connect}
_THREADS = _TASKS = 2
_CHILD_OPERATIONS = 40
_KIND_ODDS = list(itertools.accumulate(WEIGHTS.values()))
_LANES = [*LANES, *["shm"] * 7, *["tcp"] * 4]  # With an equal share, grpc would take all the time.


class Client(Member):
    def __init__(self, steady, mortal, *settings):
        super().__init__(*settings)
        self.versions, self._interrupts = Versions(self.folder, self.ledger), Interrupts()
        self._loop = asyncio.new_event_loop()
        self._clients = {}
        for security, *pair in zip(SECURITIES, steady.split(), mortal.split(), strict=True):
            tls = tls_of(self.folder, security)
            for target, address in zip(TARGETS, (*pair, pair), strict=True):
                for (style, connect), lane in itertools.product(_CONNECT.items(), LANES):
                    client = self._await(connect(address, lane=lane, tls=tls))
                    self._clients[style, lane, security, target] = client
        self._threads = []
        self._working = self._closing = False

    def _await(self, result):
        return self._loop.run_until_complete(outcome(result))

    def work(self):
        self._working = True
        jobs = [lambda: _finish(self._operate("threads"))] * _THREADS
        jobs.append(lambda: self._await(self._in_asyncio()))
        self._threads = [threading.Thread(target=job) for job in jobs]
        for thread in self._threads:
            thread.start()

    async def _in_asyncio(self):
        await asyncio.gather(*(self._operate("asyncio") for _ in range(_TASKS)))

    def work_between_commands(self):
        if self._working:
            _finish(self._operate("main", 4))
        return self._working

    def work_as_child(self):
        _finish(self._operate("threads", _CHILD_OPERATIONS))

    async def _operate(self, style, limit=None):
        for number in itertools.islice(self.ledger.numbers(), limit):
            if not self._working:
                return
            await self._operate_once(style, number)

    async def _operate_once(self, style, number):
        ledger, random = self.ledger, Random(self.seed << 32 | number)
        epoch = ledger.epoch[0]
        (kind,) = random.choices(KINDS, cum_weights=_KIND_ODDS)
        target = random.choice(SERVERS if kind in ON_ONE_SERVER else SERVERS * 3 + TARGETS)
        if target == "mortal" and epoch % 2 and random.random() < 0.9:
            target = "steady"
        path = style, random.choice(_LANES), SECURITIES[random.random() < 0.2], target
        pick, moment = random.random(), random.random() ** 3 / 100
        timeout = moment if pick < 0.005 else 1000 if pick < 0.1 else None
        cancel_after = moment if pick > 0.99 and style == "asyncio" else None

        ledger.pid[number], ledger.began[number] = os.getpid(), int(time.monotonic())
        ledger.kind[number], ledger.path[number] = KINDS.index(kind), PATHS.index(path)
        ledger.outcome[number] = OPEN
        client = self._clients["threads" if style == "main" else style, *path[1:]]
        operation = Operation(client, path, number, random, self, timeout)
        try:
            if style == "main" and random.random() < 0.5:  # The others find what those left behind.
                ledger.outcome[number] = await operation.run_interrupted(kind, self._interrupts)
            else:
                ledger.outcome[number] = await operation.run(kind, cancel_after)
        except Exception as error:
            ledger.outcome[number] = MAYBE_RAN if getattr(error, "may_have_run", 1) else NEVER_RAN
            disturbed = target != "steady" and (epoch % 2 or epoch != ledger.epoch[0])
            excuses = {
                tw.DeadlineExceededError: timeout == moment or (disturbed and kind == "watch"),
                tw.NotFoundError: disturbed,  # A restart has emptied the store and the slots.
                tw.UnavailableError: disturbed,
                tw.CancelledError: disturbed or self._closing,
            }
            if not excuses.get(type(error)):
                print(f"{kind} {number} on {path}: {traceback.format_exc()}", file=sys.stderr)

    def rest(self):
        """Hold nothing but one live connection on every path."""
        self._halt()
        self.shelf.clear()
        push._connection.cache_clear()  # tw.send keeps those of the servers that it used last.
        unheard = {
            (client, server)
            for (*_, target), client in self._clients.items()
            for server in (SERVERS if target == "replicas" else [target])
        }

        def have_all_answered():
            for client in {client for client, _ in unheard}:
                unheard.discard((client, self._await(client.call("name"))))
            return not unheard

        eventually(have_all_answered, PATIENCE)

    def _halt(self):
        self._working = False
        for thread in self._threads:
            thread.join()

    def stop(self, grace):
        """With no grace, connections close under the calls that are in flight."""
        if float(grace):
            self._halt()
        self._closing, self._working = True, False
        for client in self._clients.values():
            asyncio.run(outcome(client.close()))
        self._halt()
        self.shelf.check()


def _finish(coroutine):
    """With a blocking client it never suspends, so it needs no loop."""
    for _ in coroutine.__await__():
        raise AssertionError("it suspended")


if __name__ == "__main__":
    Client(*sys.argv[1:]).obey("connected")

"""A contender's caller and handler processes, with all that they start."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from .caller import open_caller
from .contenders import Contender
from .worker import Worker
from .workloads import Workload


class Pair:
    def __init__(self, contender: Contender, callers: int = 1) -> None:
        self.contender = contender
        self.handler = Worker()
        self.callers = [Worker() for _ in range(callers)]
        self.caller = self.callers[0]
        self.closed = False
        self._suspended: list[psutil.Process] = []

    def connect(self, workload: Workload) -> None:
        """Start a new server, and make a new connection to it from each caller."""
        workload.prepare()
        self.handler.enter(self.contender.serve, workload)
        address = self.handler.run(str)
        for caller in self.callers:
            caller.enter(open_caller, self.contender, address, workload)

    def disconnect(self) -> None:
        for worker in (*self.callers, self.handler):
            worker.exit()

    def processes(self) -> list[psutil.Process]:
        return [each for worker in (*self.callers, self.handler) for each in worker.processes()]

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Between turns the processes are suspended, since idle daemons still use the CPU."""
        self._resume()
        yield
        self._suspended = self.processes()
        for process in self._suspended:
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def close(self) -> None:
        self.closed = True
        self._resume()
        for worker in (*self.callers, self.handler):
            worker.close()

    def _resume(self) -> None:
        while self._suspended:
            with suppress(psutil.NoSuchProcess):
                self._suspended.pop().resume()

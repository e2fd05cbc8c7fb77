"""A contender's caller and handler processes, with all that they start."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from .caller import open_caller
from .contenders import Contender
from .worker import Worker
from .workloads import Workload


class Pair:
    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        self.handler = Worker()
        self.caller = Worker()
        self.closed = False
        self._suspended: list[psutil.Process] = []

    def connect(self, workload: Workload) -> None:
        """Start a new server, and make a new connection to it."""
        workload.prepare()
        self.handler.enter(self.contender.serve, workload)
        address = self.handler.run(str)
        self.caller.enter(open_caller, self.contender, address, workload)

    def disconnect(self) -> None:
        self.caller.exit()
        self.handler.exit()

    def processes(self) -> list[psutil.Process]:
        return self.caller.processes() + self.handler.processes()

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
        self.caller.close()
        self.handler.close()

    def _resume(self) -> None:
        while self._suspended:
            with suppress(psutil.NoSuchProcess):
                self._suspended.pop().resume()

"""What became of each operation, in files that outlive any process that writes to them."""

import mmap
import os
import threading
from pathlib import Path

import numpy as np

SERVERS = ("steady", "mortal")
OPEN, DONE, LEFT, MAYBE_RAN, NEVER_RAN, INTERRUPTED = range(1, 7)

_CAPACITY = 1 << 28  # The files are sparse.
_COLUMNS = {"pid": "I", "began": "I", "kind": "B", "path": "B", "outcome": "B"}


class Ledger:
    """An operation's number is its row. No cell has two writers."""

    def __init__(self, folder):
        self._folder = Path(folder)
        for name, code in _COLUMNS.items():
            setattr(self, name, self.column(name, code))
        self.runs = {server: self.column(server, "B") for server in SERVERS}
        # Odd from just before the mortal server is ended until its successor listens.
        self.epoch = self.column("epoch", "I")
        self._counting = threading.Lock()

    def column(self, name, code):
        with open(self._folder / name, "a+b") as file:
            file.truncate(_CAPACITY * np.dtype(code).itemsize)
            return memoryview(mmap.mmap(file.fileno(), 0)).cast(code)

    def numbers(self):
        """Appending is atomic, so that no process can die or stop with a lock in its hands."""
        with open(self._folder / "numbers", "ab", buffering=0) as file:
            while file.write(b"."):
                yield os.lseek(file.fileno(), 0, os.SEEK_CUR) - 1

    def count_run(self, server, number):
        with self._counting:
            self.runs[server][number] += 1

    def table(self):
        """Each column as an array, as far as it is in use."""
        (file := self._folder / "numbers").touch()
        rows = file.stat().st_size
        columns = {name: getattr(self, name) for name in _COLUMNS} | self.runs
        return {name: np.asarray(column[:rows]) for name, column in columns.items()}

"""What must hold for every input of every target."""

import contextlib
import importlib
import itertools
import logging
import pickle
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

from ..harness import KiB, MiB, assert_same
from . import wire
from .mutation import Mutator, spell

# An input has 256 KiB at most, so these leave room for a slow machine and a first import.
MAX_CASE = 256 * KiB
_MAX_CPU_SECONDS = 3
_MAX_GROWTH = 96 * MiB


def check_value(value):
    """It is writable and aligned, and survives a round trip."""
    again = wire.carried(value)
    assert_same(again, value)
    assert_same(value, again)


class Judge(logging.Handler):
    """Takes over the process: an error in the log or on any thread is a finding too."""

    def __init__(self, name):
        super().__init__(logging.ERROR)
        self._target = importlib.import_module(f"{__package__}.{name}")
        self._faults = []
        self._reported = set()
        self.seeds = self._target.seeds() + getattr(self._target, "ONCE_FAILED", [])
        logging.getLogger().addHandler(self)
        threading.excepthook = sys.unraisablehook = lambda hook: self._note(hook.exc_value)
        warnings.simplefilter("error")

    def emit(self, record):
        error = sys.exception()
        self._note(error) if error else self._faults.append((record.msg, record.getMessage()))

    def _note(self, error):
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "/lib/python" not in frame.filename]
        kind = f"{type(error).__name__} in {ours[-1].name}:{ours[-1].lineno}" if ours else "unknown"
        self._faults.append((kind, "".join(traceback.format_exception(error))))

    def warm_up(self):
        """Make the lazy imports, which take seconds if they are instrumented."""
        for case in self.seeds:
            with contextlib.suppress(Exception):  # It fails again when it is judged.
                self._target.run(case)

    def faults(self, data):
        """For a pickled case, a report for each kind of fault that has not had one."""
        seconds, peak = time.process_time(), _peak()
        try:
            self._target.run(pickle.loads(data))
        except Exception as error:
            self._note(error)
        if (seconds := time.process_time() - seconds) > _MAX_CPU_SECONDS:
            self._faults.append(("time", f"it took {seconds:.1f} s"))
        if (growth := _peak() - peak) > _MAX_GROWTH:
            self._faults.append(("memory", f"it took {growth // MiB} MiB"))
        faults, self._faults = self._faults, []
        new = {kind: text for kind, text in faults if kind not in self._reported}
        self._reported.update(new)
        return {kind: f"{text}\n{spell(pickle.loads(data))}\n" for kind, text in new.items()}


def _peak():
    """Of this process's memory. That of getrusage starts at the parent's."""
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(b"VmHWM:")[2].split(None, 1)[0]) * KiB


def run_seeded(name, count):
    """The short form. Prints one report for each kind of fault."""
    judge = Judge(name)
    mutator = Mutator(judge.seeds)
    seeds = [pickle.dumps(case) for case in judge.seeds]
    mutants = (mutator.mutate(pickle.loads(seeds[n % len(seeds)])) for n in range(count))
    for data in itertools.chain(seeds, map(pickle.dumps, mutants)):
        for report in judge.faults(data).values():
            print(report)

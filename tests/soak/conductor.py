"""Starts the soak's processes, does them harm, and judges the run."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import psutil
from tensorwire.transport.steward import IDLE_PERIOD

from ..harness import ROOT
from . import certificates
from .client import KINDS, PATHS
from .ledger import DONE, INTERRUPTED, LEFT, MAYBE_RAN, NEVER_RAN, OPEN, SERVERS, Ledger
from .member import PATIENCE
from .operations import UNCOUNTED
from .versions import Versions

# The steady ones live through the whole run, so that whatever they leak adds up.
STEADY = ("steady server", "steady client")
MORTAL = ("mortal server", "mortal client")
FAULTS = [(fault, name) for fault in ("kill", "stop") for name in MORTAL]
FAULTS += [(fault, name) for fault in ("pause", "fork") for name in STEADY + MORTAL]
# By how much a gauge may end above its first reading. Bounded caches are still filling by then.
SLACK = {"heap KiB": 16_384, "objects": 20_000, "native threads": 4}
EMPTY = ("pooled bytes", "segments")
_ENVIRONMENT = {
    "GRPC_VERBOSITY": "NONE",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # Any other arena keeps megabytes that are free, and hides a leak.
}


class Failure(Exception):
    pass


class Conductor:
    def __init__(self, folder, seed, haste):
        self._ledger, self._log = Ledger(folder), Path(folder, "log")
        self._settings, self._haste = (folder, seed, haste), haste
        self._random = Random(seed)
        self._members, self._groups = {}, []
        # At a loopback address of their own, no other socket takes a port during a restart.
        host = f"127.1.{os.getpid() >> 8 & 255}.{os.getpid() & 255}"
        self._addresses = dict.fromkeys(SERVERS, f"{host}:0 {host}:0")  # Plain, and with TLS.
        certificates.issue(folder, host)
        self._versions = Versions(folder, self._ledger)
        self._faults = Counter()
        self._readings = []
        self._next_look = 0.0

    def _start(self, name):
        life, role = name.split()
        arguments = (life, self._addresses[life]) if role == "server" else self._addresses.values()
        with self._log.open("a") as log:
            self._members[name] = member = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.{role}", *arguments]
                + [str(setting) for setting in self._settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=ROOT,
                env=os.environ | _ENVIRONMENT,
                process_group=0,
            )
        self._groups.append(member.pid)
        greeting = self._answer(name, "its start")
        if role == "server":
            self._addresses[life] = greeting
        else:
            self._ask(name, "work")

    def _ask(self, name, command):
        with contextlib.suppress(BrokenPipeError):
            self._members[name].stdin.write(f"{command}\n".encode())
        return self._answer(name, command)

    def _answer(self, name, command):
        out = self._members[name].stdout
        self._wait(lambda: select.select([out], [], [], 0.02)[0], f"{command} of the {name}")
        if not (line := out.readline()):
            raise Failure(f"the {name} ended with {self._members[name].wait()} in {command}")
        return json.loads(line)

    def _wait(self, condition, what):
        end = time.monotonic() + PATIENCE
        while not condition():
            self._look()
            if time.monotonic() > end:
                self._hang(what)
            time.sleep(0.01)

    def _look(self):
        if self._log.stat().st_size:
            time.sleep(0.2)  # For the rest of it.
            raise Failure("a process complained")
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + 5
        table = self._ledger.table()
        late = (table["outcome"] == OPEN) & (table["began"] < time.monotonic() - PATIENCE)
        for number in np.flatnonzero(late):
            if _is_alive(int(table["pid"][number])):
                self._hang(_describe(table, number))
            table["outcome"][number] = MAYBE_RAN

    def _hang(self, what):
        for member in self._members.values():
            member.send_signal(signal.SIGUSR1)  # It prints its stacks.
            time.sleep(0.5)
        raise Failure(f"hang in {what}")

    def _harm(self, fault, name):
        member = self._members[name]
        if fault == "fork":
            self._ask(name, "fork")
        elif fault == "pause":
            member.send_signal(signal.SIGSTOP)
            time.sleep(self._random.uniform(0.05, 0.6))
            member.send_signal(signal.SIGCONT)
        else:
            self._ledger.epoch[0] += name == "mortal server"
            self._end(name, self._random.choice([0, 5]) if fault == "stop" else None)
            self._start(name)
            self._ledger.epoch[0] += name == "mortal server"
        self._faults[fault] += 1
        for each in self._members:
            self._ask(each, "check")

    def _end(self, name, grace):
        member = self._members[name]
        if grace is None:
            member.kill()
        else:
            self._ask(name, f"stop {grace}")
        self._wait(lambda: member.poll() is not None, f"the exit of the {name}")
        with member:
            code = member.returncode
        if code != (-signal.SIGKILL if grace is None else 0):
            raise Failure(f"the {name} ended with {code}")

    def _completed(self):
        outcomes = self._ledger.table()["outcome"]
        return np.count_nonzero(outcomes == DONE) + np.count_nonzero(outcomes == LEFT)

    def _advance(self, count):
        """Let the traffic go on until that many operations have been completed."""
        while (before := self._completed()) < count:
            time.sleep(min(0.02 + (count - before) / 20_000, 1))
            self._wait(lambda before=before: self._completed() > before, "all operations")
            self._look()

    def _measure(self):
        """With no traffic, and nothing kept, wait until the steady ones have let go of all."""
        for name in sorted(self._members, key=lambda name: "server" in name):
            self._ask(name, "rest")
        self._wait(lambda: not self._strays(), "a forked child")
        for name in STEADY:  # A forked client may have left more.
            self._ask(name, "rest")
        time.sleep(3 * IDLE_PERIOD / self._haste + 0.5)
        end = time.monotonic() + 3 * PATIENCE  # gRPC takes its time over idle connections.
        while True:
            reading = {name: self._ask(name, "gauges") for name in STEADY}
            if not (excess := _excess(reading, (self._readings or [reading])[0])):
                self._readings.append(reading)
                return
            if time.monotonic() > end:
                self._readings.append(reading)
                garbage = [
                    f"left in the {name}: {self._ask(name, 'garbage')}" for name in self._members
                ]
                raise Failure("\n".join([*self._judge(), *garbage, "not level:", *excess]))
            time.sleep(0.5)

    def _strays(self):
        """The live processes that members have started."""
        members = {member.pid for member in self._members.values()}
        found = []
        for pid in set(psutil.pids()) - members:
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(pid) in self._groups and _is_alive(pid):
                    found.append(pid)
        return found

    def run(self, operations, faults):
        for name in sorted(STEADY + MORTAL, key=lambda name: "client" in name):
            self._start(name)
        rounds = range(faults // len(FAULTS) + 1)
        plan = [fault for _ in rounds for fault in self._random.sample(FAULTS, len(FAULTS))]
        for index, fault in enumerate(plan[:faults]):
            self._advance(operations * (index + 1) // (faults + 1))
            if index == faults // 4:
                self._measure()
                for name in ("steady client", "mortal client"):
                    self._ask(name, "work")
            self._harm(*fault)
        self._advance(max(operations, self._completed() + 100))
        self._measure()
        for name in reversed(list(self._members)):
            self._end(name, grace=5)
        self._look()
        return self._judge()

    def _judge(self):
        table = self._ledger.table()
        runs, outcome = table["steady"] + table["mortal"], table["outcome"]
        counted = ~np.isin(table["kind"], [KINDS.index(kind) for kind in UNCOUNTED])
        for verdict, wrong in {
            "ran twice": runs > 1,
            "ran, though its error said that it had not": (outcome == NEVER_RAN) & (runs > 0),
            "succeeded without running": (outcome == DONE) & counted & (runs == 0),
        }.items():
            if numbers := np.flatnonzero(wrong).tolist():
                raise Failure(f"{_describe(table, numbers[0])} {verdict} ({len(numbers)} did)")
        if conflicts := self._versions.conflicts():
            raise Failure(f"{conflicts[0]} has named two values ({len(conflicts)} have)")
        completed = np.isin(outcome, [DONE, LEFT])
        kinds = np.bincount(table["kind"][completed], minlength=len(KINDS))
        paths = Counter()
        for path, count in zip(
            PATHS, np.bincount(table["path"][completed], minlength=len(PATHS)), strict=True
        ):
            paths.update(dict.fromkeys(path, count))
        first, last = self._readings[0], self._readings[-1]
        return [
            f"completed: {completed.sum():,} operations, of which {(outcome == LEFT).sum():,} "
            "were left on purpose",
            f"  {_listed(dict(zip(KINDS, kinds, strict=True)))}",
            f"  {_listed(paths)}",
            f"interrupted: {(outcome == INTERRUPTED).sum():,} operations",
            f"failed by a fault or a timeout: {(outcome == NEVER_RAN).sum():,} that never ran, "
            f"{np.isin(outcome, [MAYBE_RAN, OPEN]).sum():,} that may have",
            f"faults: {self._faults.total()} ({_listed(self._faults)})",
            *(
                f"{name}, at rest: "
                + ", ".join(f"{g} {first[name][g]:,} -> {n:,}" for g, n in last[name].items())
                for name in STEADY
            ),
        ]

    def close(self):
        for member in self._members.values():
            with member:
                member.kill()
        for pid in self._strays():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _describe(table, number):
    return f"{KINDS[table['kind'][number]]} {number} on {PATHS[table['path'][number]]}"


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _excess(reading, first):
    return [
        f"the {name}'s {gauge} went from {first[name][gauge]:,} to {value:,}"
        for name, gauges in reading.items()
        for gauge, value in gauges.items()
        if value > (0 if gauge in EMPTY else first[name][gauge] + SLACK.get(gauge, 0))
    ]


def soak(operations, faults, seed, haste=1):
    """The lines of a summary, or a Failure. `haste` shortens the library's idle periods."""
    with (
        tempfile.TemporaryDirectory(prefix="tensorwire-soak-") as folder,
        contextlib.closing(Conductor(folder, seed, haste)) as conductor,
    ):
        try:
            return conductor.run(operations, faults)
        except Failure as failure:
            raise Failure(f"{Path(folder, 'log').read_text()[:40_000]}\n{failure}") from None

"""What the soak's clients and servers share. Whatever one writes to stderr fails the run."""

import ctypes
import faulthandler
import gc
import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from inspect import isframe
from pathlib import Path

import psutil
import tensorwire as tw
from tensorwire.transport import steward, workers

from ..harness import segments
from .ledger import Ledger
from .payloads import Shelf

PATIENCE = 60  # Seconds. Whatever takes longer has hung.


def hasten(factor):
    """Make pools shrink, and idle threads end, that many times sooner."""
    period = steward.IDLE_PERIOD / factor
    steward.TICK = min(steward.TICK, period / 2)
    workers._IDLE_SECONDS /= factor
    for name, module in list(sys.modules.items()):
        if name.startswith("tensorwire.") and "IDLE_PERIOD" in vars(module):
            module.IDLE_PERIOD = period


def fork(work):
    """The id of a child, which succeeds if `work` returns."""
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def join(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code != -signal.SIGALRM, "hang in a forked child"
    assert code == 0, f"a forked child ended with {code}"


def _print_stacks(*_):
    """Each stack once. faulthandler can crash when it reads those of threads that are running."""
    frames = sys._current_frames().values()
    stacks = Counter("".join(traceback.format_stack(frame, limit=8)) for frame in frames)
    for stack, count in stacks.items():
        print(f"{count} threads of {sys.argv[0]}:\n{stack}", file=sys.stderr)


class Member:
    """It does each command that comes on stdin, and answers with a line of JSON."""

    def __init__(self, folder, seed, haste):
        self.ledger, self.seed, self.shelf = Ledger(folder), int(seed), Shelf()
        self.folder = folder
        hasten(float(haste))
        faulthandler.enable()
        signal.signal(signal.SIGUSR1, _print_stacks)
        gc.disable()  # Memory must come back without it.

    def obey(self, greeting):
        print(json.dumps(greeting), flush=True)
        while line := self._next_command():
            command, *arguments = line.split()
            print(json.dumps(getattr(self, command)(*arguments)), flush=True)
            if command == "stop":
                return
        os.killpg(0, signal.SIGKILL)  # The conductor has died.

    def _next_command(self):
        while not select.select([sys.stdin], [], [], 0)[0] and self.work_between_commands():
            pass
        return sys.stdin.readline()

    def work_between_commands(self):
        """Do a little in the main thread. False if there is nothing to do."""
        return False

    def check(self):
        self.shelf.check()

    def fork(self):
        threading.Thread(target=join, args=[fork(self._be_child)]).start()

    def _be_child(self):
        self.shelf.check()
        self.work_as_child()
        time.sleep(0.5)  # The parent drops its own, and must not have their memory reused.
        self.shelf.check()
        self.shelf.spoil()

    def work_as_child(self):
        pass

    def gauges(self):
        ctypes.pythonapi.malloc_trim(0)
        status = dict(
            line.split(":", 1) for line in Path("/proc/self/status").read_text().split("\n") if line
        )
        pools = tw.memory_stats()
        return {
            "pooled bytes": pools["in_use"] + pools["idle"],
            "segments": segments(os.getpid()),
            "heap KiB": int(status["RssAnon"].split()[0]),
            "objects": sys.getallocatedblocks(),
            "descriptors": psutil.Process().num_fds(),
            "threads": threading.active_count(),
            "native threads": int(status["Threads"]),
        }

    def garbage(self):
        """What the pools hold, and what only a collection would free: for memory that stays."""
        pools = {kind: use for kind, use in tw.memory_stats()["pools"].items() if any(use.values())}
        held = {"pools": pools, "tensors": tw.live_tensors()[:10]}
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        frames = Counter(each.f_code.co_qualname for each in gc.garbage if isframe(each))
        types = Counter(type(each).__qualname__ for each in gc.garbage)
        return held | {"types": dict(types.most_common(10)), "frames": dict(frames)}

"""What the soak's clients and servers share. Whatever one writes to stderr fails the run."""

import ctypes
import faulthandler
import gc
import json
import os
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


class Member:
    """It does each command that comes on stdin, and answers with a line of JSON."""

    def __init__(self, folder, seed, haste):
        self.ledger, self.seed, self.shelf = Ledger(folder), int(seed), Shelf()
        hasten(float(haste))
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        gc.disable()  # Memory must come back without it.

    def obey(self, greeting):
        print(json.dumps(greeting), flush=True)
        for line in sys.stdin:
            command, *arguments = line.split()
            print(json.dumps(getattr(self, command)(*arguments)), flush=True)
            if command == "stop":
                return
        os.killpg(0, signal.SIGKILL)  # The conductor has died.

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
        """What only a collection would free: where to look when memory is not level."""
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        frames = Counter(each.f_code.co_qualname for each in gc.garbage if isframe(each))
        types = Counter(type(each).__qualname__ for each in gc.garbage)
        return {"types": dict(types.most_common(10)), "frames": dict(frames)}

"""An exception between any two bytecodes of the GPU path costs that call, and nothing else.

Only the code that GPU tensors add to a call is swept, and each bytecode only in the first
operation that reaches it. With TENSORWIRE_TEST_SWEEP=full each operation is swept whole.
"""

import gc
import itertools
import signal
import threading
import time
from collections import deque
from functools import partial

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport.gpu import cuda, staging, windows

from ..harness import KiB, ServerProcess, echo, eventually
from ..interrupts.sweep import Sweep
from ..interrupts.test_every_bytecode import FULL, sweep_through
from . import rig

# On hardware, each of the thousands of sessions would take milliseconds of CUDA calls.
pytestmark = [rig.only_fake, pytest.mark.timeout(3600 if FULL else 600)]

_SIZES = (20 * KiB, 5 * KiB, 100)
_SPOILED = 255
_FILES = ("/transport/gpu/", "/transport/frameworks/cupy.py")
_FUNCTIONS = (
    *("ShmLink._borrow_from_gpu", "ShmLink._read_windows", "ShmLink._share", "InGpu."),
    *("Link.recv_value", "Placement._allocate", "Placement._move", "Placement.flush"),
    *("Tensor.to", "Tensor.copy_to_host_async"),
)


class GpuSweep(Sweep):
    def _enter(self, frame, event, argument):
        code = frame.f_code
        is_for_gpu = any(name in code.co_filename for name in _FILES)
        if FULL or is_for_gpu or code.co_qualname.startswith(_FUNCTIONS):
            return super()._enter(frame, event, argument)
        return None


class Ledger:
    """It keeps results, and the tensors of interrupted calls. None of them may ever change."""

    def __init__(self, key):
        self.key = key
        self._fills = itertools.cycle(range(1, 250))
        self._kept = deque(maxlen=24)
        self._in_call = []

    def value(self):
        """Tensors that a call reads or writes, and what they are filled with."""
        fills = [next(self._fills) for _ in _SIZES]
        pairs = zip(_SIZES, fills, strict=True)
        tensors = [rig.upload(np.full(size, fill, np.uint8)) for size, fill in pairs]
        self._in_call += tensors
        return tensors, fills

    def keep(self, tensors, fills):
        self._in_call.clear()
        self._kept += zip(tensors, fills, strict=True)

    def take_back(self):
        """An interrupted call has ended, so its tensors are ours to overwrite."""
        while self._in_call:
            tensor = self._in_call.pop()
            rig.write(tensor, np.full(tensor.shape, _SPOILED, np.uint8))
            self._kept.append((tensor, _SPOILED))

    def clear(self):
        self._kept.clear()

    def check(self):
        rig.runtime.deviceSynchronize()
        assert all((rig.download(tensor) == fill).all() for tensor, fill in self._kept)


def call(client, ledger):
    sent, fills = ledger.value()
    ledger.keep(echo(client, sent), fills)


def call_into(client, ledger):
    (sent, fills), (targets, _) = ledger.value(), ledger.value()
    echo(client, sent, into=targets)
    ledger.keep(targets, fills)


def loan(client, ledger):
    lent = client.loan(_SIZES[0], "uint8", device="cuda")
    rig.write(lent.array, np.full(_SIZES[0], 7, np.uint8))
    ledger.keep([echo(client, lent)], [7])


def put_and_get(store, ledger):
    sent, fills = ledger.value()
    store.put(ledger.key, sent)
    ledger.keep([*store.get(ledger.key), *store.get(ledger.key, copy=False)], fills * 2)


def move(_, ledger):
    sent, fills = ledger.value()
    (tensor := tw.Tensor(sent[0])).copy_to_host_async()
    ledger.keep([tensor.to("cpu").to("cuda")], fills[:1])


@pytest.fixture(scope="module")
def swept():
    return set()


@pytest.fixture(scope="module")
def server():
    with ServerProcess("gpu", store=["1GiB"]) as process:
        process.client = tw.connect(process.address, lane="tcp")
        with process.client:
            process.client.call("shorten_idle_period")
            yield process


def in_use(stats):
    return sum(stats["pools"][kind]["in_use"] for kind in ("gpu", "gpu_export"))


@pytest.mark.parametrize(
    ("lane", "operation"),
    [
        *[("shm", operation) for operation in (call, call_into, loan, put_and_get, move)],
        *[("tcp", call_into), ("grpc", call), ("no lane", put_and_get)],
    ],
)
def test_only_the_interrupted_call_is_lost(server, lane, operation, swept, key, monkeypatch):
    # So that a small value has several chunks and windows in flight.
    monkeypatch.setattr(staging, "_CHUNK", 8 * KiB)
    monkeypatch.setattr(windows, "WINDOW", 16 * KiB)
    sweep, ledger = GpuSweep(ours_only=True), Ledger(key)
    sweep.done = set() if FULL else swept
    gc.collect()
    before = in_use(tw.memory_stats())

    def run(client):
        ledger.take_back()
        operation(client, ledger)

    if lane == "no lane":
        sweep_through(sweep, partial(run, tw.Store()), ledger)
    else:
        with tw.connect(server.address, lane=lane) as client:
            sweep_through(sweep, partial(run, client), ledger)
            assert client.gpu_lane == ("cuda-ipc" if lane == "shm" else "host")
    ledger.clear()
    for name in server.client.keys():
        server.client.delete(name)
    eventually(lambda: gc.collect() >= 0 and in_use(tw.memory_stats()) <= before, timeout=20)
    eventually(lambda: not in_use(server.client.call("memory_stats")), timeout=20)


def test_ctrl_c_waits_for_a_copy_that_is_writing_to_a_target(server, lane, monkeypatch):
    steps, copy = [], cuda.copy
    into = rig.upload(np.zeros(64 * KiB, np.uint8))

    def slow_copy(device, stream, target, source, size):
        if target == into.data.ptr:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
            steps.append("copied")
        copy(device, stream, target, source, size)

    monkeypatch.setattr(cuda, "copy", slow_copy)
    with tw.connect(server.address, lane=lane) as client:
        with pytest.raises(KeyboardInterrupt):
            client.call("on_gpu", {"size": into.size, "fill": 1}, into=into)
        assert steps == ["copied"]

import collections
import os
import threading
import time
import zlib

import numpy as np
import tensorwire as tw

from ..harness import random_bytes
from . import streams


def register(server):
    kept = []
    counts = collections.Counter()
    gates = collections.defaultdict(threading.Event)
    scratch = np.zeros(6 << 20, np.int32)
    streams.register(server, counts)

    @server.method(concurrency=64)
    def echo(value):
        """Returns what it gets."""
        return value

    server.method(echo, name="echo_handle", framework="tensor")

    @server.method
    def anything(**inputs):
        return inputs

    @server.method
    def add(a, b=1):
        return {"sum": a + b, "difference": a - b, 7: "seven"}

    @server.method
    def checksum(value):
        return zlib.crc32(value)

    @server.method
    def make(size, seed=0):
        return random_bytes(size, seed)

    @server.method
    def full(size, fill):
        return np.broadcast_to(np.uint8(fill), size)

    @server.method
    def repeat(value, times):
        return [value] * times

    @server.method
    def keep(value):
        kept.append(value)

    @server.method
    def kept_count():
        return len(kept)

    @server.method
    def take_kept():
        values, kept[:] = kept[:], []
        return values

    @server.method
    def clobber(value):
        assert value.flags.writeable
        assert value.ctypes.data % 64 == 0
        value[...] = 0

    @server.method
    def reuse_buffer(fill):
        scratch[:] = fill
        return scratch

    @server.method(concurrency=64)
    def context(ctx: tw.Context):
        names = "request_id", "metadata", "outputs", "peer", "lane", "cancelled"
        return {name: getattr(ctx, name) for name in names} | {"left": ctx.time_remaining()}

    @server.method
    def fail(kind, message="it broke", value=None):
        raise (getattr(tw, kind, None) or __builtins__[kind])(message)

    @server.method
    def bad_result():
        return {"fine": 1, "bad": [0, {1, 2}]}

    @server.method(concurrency=64)
    def forward(address, method, inputs, lane="auto"):
        with tw.connect(address, lane=lane) as client:
            return client.call(method, inputs)

    def hold(key, ctx: tw.Context, value=None, heed=True):
        """Waits for `release`, reading its input all the while."""
        counts[key] += 1
        while not gates[key].wait(0.01):
            if value is not None:
                zlib.crc32(value)
            if heed and ctx.cancelled:
                counts[f"{key} cancelled"] += 1
                break
        return value

    server.method(hold)
    server.method(hold, name="hold_many", concurrency=64)
    server.method(hold, name="hold_two", concurrency=2, max_queue=1)

    @server.method
    def release(key):
        gates[key].set()

    @server.method(concurrency=64)
    def count(key):
        return counts[key]

    @server.method
    def queued(method):
        return len(server._service.find(method).gate.waiting)

    @server.method
    def lend(size, fill, ctx: tw.Context, keep_view=False):
        with ctx.loan(size, "uint8") as loan:
            loan.array[:] = fill
            if keep_view:
                kept.append(loan.array)
            return {"loan": loan}

    @server.method
    def expect(**options):
        kept.append(server.expect(**options))
        return kept[-1].descriptor

    @server.method
    def wait_for_slot(timeout):
        return kept[-1].wait(timeout), kept.pop().shape

    @server.method
    def fork_and_linger(seconds):
        if (pid := os.fork()) == 0:
            time.sleep(seconds)
            os._exit(0)
        return pid

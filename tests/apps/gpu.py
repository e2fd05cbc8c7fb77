"""The basic methods, and some for GPU tensors."""

import numpy as np
import tensorwire as tw
from tensorwire.transport.gpu import cuda, ipc
from tensorwire.transport.gpu.devices import DEVICES

from ..gpu import fake, rig
from . import basic


def register(server):
    basic.register(server)
    buffers = {}

    def where(value):
        if isinstance(value, list):
            return list(map(where, value))
        return str(tw.Tensor(value).device)

    server.method(where)
    server.method(lambda value: {where(t): None for t in value.values()}, name="where_all")
    server.method(where, name="where_on_host", device="cpu")
    if DEVICES.uuids:
        server.method(where, name="where_on_gpu", device="gpu")

    @server.method
    def uuid_and_values(value):
        return DEVICES.uuids[value.device.id], rig.download(value)

    @server.method
    def on_gpu(size, fill):
        """Returns one buffer again and again, while a kernel is still filling it."""
        rig.slowly(take(size), fill)
        return buffers[size]

    @server.method
    def take(size):
        if size not in buffers:
            buffers[size] = rig.empty((size,), np.uint8)
        return buffers[size]

    @server.method
    def lend_gpu(size, fill, ctx: tw.Context):
        loan = ctx.loan(size, "uint8", device="cuda")
        rig.slowly(loan.array, fill)
        return loan

    @server.method
    def used():
        return rig.used()

    @server.method
    def counters():
        return dict(fake.counters())

    @server.method
    def spoil_proofs(how):
        """Raise what no CUDA call is expected to, or never answer."""
        if how == "raise":
            cuda.open_import = lambda device, handle: (0x80).to_bytes(signed=True)
        else:
            ipc.Ipc._answer = lambda self, test: None

    server.method(fake.fail, name="fail_in_cuda")
    server.method(rig.shorten_idle_period)
    server.method(rig.contexts)
    server.method(tw.memory_stats)

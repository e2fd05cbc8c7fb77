"""The basic methods, and some for GPU tensors."""

import numpy as np
import tensorwire as tw
from tensorwire.transport.gpu.devices import DEVICES

from ..gpu import rig
from . import basic


def register(server):
    basic.register(server)
    buffers = {}

    def where(value):
        if isinstance(value, list):
            return list(map(where, value))
        return str(tw.Tensor(value).device)

    server.method(where)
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
    def stats():
        return dict(rig.standin.stats)

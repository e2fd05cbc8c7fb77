"""Holds views for the memory model, which has a Keeper of its own for the client's side."""

import os
import zlib

import numpy as np
import tensorwire as tw

from ..soak.member import fork, hasten, join

HASTE = 250


def as_array(view):
    return view.numpy() if hasattr(view, "numpy") else np.asarray(view)


class Keeper:
    """Views by number. Each is some framework's flat tensor of bytes."""

    def __init__(self):
        self.views = {}
        self._children = []

    def keep(self, number, value):
        self.views[number] = value

    def slice(self, number, source, start, stop):
        self.views[number] = self.views[source][start:stop]

    def write(self, number, fill):
        as_array(self.views[number])[:] = fill

    def drop(self, number):
        del self.views[number]

    def digests(self):
        return {number: zlib.crc32(as_array(view)) for number, view in self.views.items()}

    def fork(self):
        """The child holds the same views, and must find them unchanged when it is joined."""
        before, (wait, go) = self.digests(), os.pipe()

        def hold():
            os.close(go)
            os.read(wait, 1)
            assert self.digests() == before, "a forked child's views changed"
            for number in self.views:
                self.write(number, 66)

        self._children.append((fork(hold), go))
        os.close(wait)

    def join(self):
        while self._children:
            pid, go = self._children.pop()
            os.write(go, b"!")
            os.close(go)
            join(pid)


def register(server):
    hasten(HASTE)
    keeper = Keeper()
    for name in ("keep", "slice", "write", "drop", "digests", "fork", "join"):
        server.method(getattr(keeper, name))

    @server.method
    def give(number):
        return keeper.views[number]

    @server.method
    def lend(value, ctx: tw.Context, number=None):
        """With a `number`, a view of the loan stays here."""
        loan = ctx.loan(value.shape, value.dtype)
        loan.array[:] = value
        if number is not None:
            keeper.keep(number, loan.array[:])
        return loan

    @server.method
    def put(key, value):
        return server.store.put(key, value)

    @server.method
    def get(key, number):
        keeper.keep(number, server.store.get(key)["x"])

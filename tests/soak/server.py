"""A server of the soak. Each handler counts its run before it does anything else."""

import asyncio
import sys
import traceback

import numpy as np
import tensorwire as tw

from ..harness import MiB
from .member import Member
from .payloads import LENT, make, make_tensor, scribble, writable


class CountingStore(tw.Store):
    def __init__(self, count):
        super().__init__("1GiB", keep=2)
        self._count = count

    def _commit(self, write, version):
        self._count(version.value["number"])
        return super()._commit(write, version)


class Server(Member):
    def __init__(self, name, address, *settings):
        super().__init__(*settings)
        self._name = name
        self._buffer = np.ones(6 * MiB, np.uint8)
        self.server = tw.Server(address, store=CountingStore(self._count))
        for method in (self.swap, self.swap_async, self.refuse, self.lend):
            self.server.method(method, concurrency=4)
        for method in (self.reuse, self.items, self.items_async, self.chat, self.chat_async):
            self.server.method(method)

    def _count(self, number):
        self.ledger.count_run(self._name, int(number))
        return self.seed, int(number)

    def _take(self, value, expected, label):
        try:
            self.shelf.take(value, expected, f"the input {label}")
        except AssertionError:
            traceback.print_exc()  # The caller may have gone.
            raise

    def swap(self, number, value):
        label = self._count(number)
        self._take(value, make(label), label)
        return make((*label, -1))

    async def swap_async(self, number, value):
        result = self.swap(number, value)
        await asyncio.sleep(0)
        return result

    def refuse(self, number, value):
        self.swap(number, value)
        raise tw.UnavailableError("refused on purpose")  # It must not be taken for a lost call.

    def reuse(self, number):
        """Every result is in the same memory."""
        tensor = make_tensor(self._count(number), LENT)
        result = np.ndarray(tensor.shape, tensor.dtype, self._buffer)
        result[...] = tensor
        return result

    def lend(self, number, value, ctx: tw.Context):
        label = self._count(number)
        self._take(value, make_tensor(label, LENT), label)
        tensor = make_tensor((*label, -1), LENT)
        loan = ctx.loan(tensor.shape, tensor.dtype)
        loan.array[...] = tensor
        return loan

    def items(self, number, count):
        label = self._count(number)
        for index in range(count):
            yield (item := writable(make((*label, index))))
            scribble(item)

    async def items_async(self, number, count):
        for item in self.items(number, count):
            yield item

    def _answer(self, item, *label):
        self._take(item, make(label), label)
        return make((*label, -1))

    def chat(self, number, items: tw.Stream):
        label = self._count(number)
        for index, item in enumerate(items):
            yield self._answer(item, *label, index)

    async def chat_async(self, number, items: tw.Stream):
        label, index = self._count(number), 0
        async for item in items:
            yield self._answer(item, *label, index)
            index += 1

    def rest(self):
        self.shelf.clear()
        for key in self.server.store.keys():
            self.server.store.delete(key)

    def stop(self, grace):
        self.server.stop(float(grace))
        self.shelf.check()


if __name__ == "__main__":
    member = Server(*sys.argv[1:])
    member.obey(member.server.start().address)

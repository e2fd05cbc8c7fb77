"""A server process of the soak. A handler counts its run before it does anything else."""

import asyncio
import sys
import traceback

import numpy as np
import tensorwire as tw

from ..harness import MiB
from .certificates import SECURITIES, tls_of
from .member import Member
from .payloads import LARGE, LENT, make, make_several, make_tensor, scribble, writable

_OPEN_SLOTS = 256  # Beyond these, the oldest belong to operations that were given up.


class CountingStore(tw.Store):
    def __init__(self, count):
        super().__init__("1GiB", keep=2)
        self._count = count

    def _commit(self, write, version):
        number = super()._commit(write, version)
        if not version.value["round"]:  # An operation with several puts numbers them from 1.
            self._count(version.value["number"])
        return number


class Service:
    """One tw.Server, with its methods and its store."""

    def __init__(self, member, address, tls):
        self._member, self._slots = member, {}
        self._buffer = np.ones(6 * MiB, np.uint8)
        self.server = tw.Server(address, tls=tls, store=CountingStore(self._count))
        for method in (self.swap, self.swap_async, self.swap_several, self.refuse, self.lend):
            self.server.method(method, concurrency=4)
        for method in (self.reuse, self.items, self.items_async, self.chat, self.chat_async):
            self.server.method(method)
        for method in (self.large, self.open_slot, self.empty_slot, self.name):
            self.server.method(method, concurrency=4)

    def _count(self, number):
        self._member.ledger.count_run(self._member.name, int(number))
        return self._member.seed, int(number)

    def _take(self, value, expected, label):
        try:
            self._member.shelf.take(value, expected, f"the input {label}")
        except AssertionError:
            traceback.print_exc()  # The caller may have gone.
            raise

    def name(self):
        return self._member.name

    def swap(self, number, value):
        label = self._count(number)
        self._take(value, make(label), label)
        return make((*label, -1))

    async def swap_async(self, number, value):
        result = self.swap(number, value)
        await asyncio.sleep(0)
        return result

    def swap_several(self, number, value):
        label = self._count(number)
        self._take(value, make_several(label), label)
        return make_several((*label, -1))

    def large(self, number):
        return make_tensor(self._count(number), LARGE)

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

    def open_slot(self, number, shape, dtype):
        self._slots[int(number)] = slot = self.server.expect(shape, dtype)
        for forgotten in list(self._slots)[:-_OPEN_SLOTS]:
            self._slots.pop(forgotten, None)
        return slot.descriptor

    def empty_slot(self, number):
        if (slot := self._slots.pop(int(number), None)) is None:
            raise tw.NotFoundError("an earlier server opened that slot")
        return slot.wait(timeout=10)

    def rest(self):
        self._slots.clear()
        for key in self.server.store.keys():
            self.server.store.delete(key)


class Server(Member):
    def __init__(self, name, addresses, *settings):
        super().__init__(*settings)
        self.name = name
        self.services = [
            Service(self, address, tls_of(self.folder, security))
            for security, address in zip(SECURITIES, addresses.split(), strict=True)
        ]

    def rest(self):
        self.shelf.clear()
        for service in self.services:
            service.rest()

    def stop(self, grace):
        for service in self.services:
            service.server.stop(float(grace))
        self.shelf.check()


if __name__ == "__main__":
    member = Server(*sys.argv[1:])
    member.obey(" ".join(service.server.start().address for service in member.services))

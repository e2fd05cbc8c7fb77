"""A model of blocks, loans and the store: nothing is reused while a view of it lives.

Each view has a twin in ordinary memory, which is sliced and written as it is. So NumPy itself
says which views may alias, and after each step every view must equal its twin.
"""

import gc
import importlib.util
import itertools
import sys
import time
import zlib

import numpy as np
import pytest
import tensorwire as tw
from hypothesis import HealthCheck, Phase, seed, settings, stateful
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from tensorwire.client.lanes import LANES
from tensorwire.transport import steward

from ..apps.keeper import HASTE, Keeper, as_array
from ..harness import KiB, MiB, ServerProcess, eventually, random_bytes
from .member import hasten

_NOISE = random_bytes(2 * MiB)
# Inline, packed, a block of its own, and large enough for a vault. Few, so that holes fit again.
_SIZES = (100, 40 * KiB, 64 * KiB, 200_001, MiB + 5)
_KEEP = 2
_WRAPPERS = {"memoryview": memoryview, "dlpack": np.from_dlpack, "strided": lambda a: a[::-1][::-1]}
if not np.from_dlpack(_NOISE).flags.writeable:  # As in NumPy 2.1.
    del _WRAPPERS["dlpack"]
_FRAMEWORKS = ["numpy"]
if importlib.util.find_spec("torch"):
    # Now, because importing it leaves cycles that hold the frames of whoever did so.
    _FRAMEWORKS.append(importlib.import_module("torch").__name__)

sizes = st.sampled_from([*_SIZES[::-1], *_SIZES[2:]])
sides = st.sampled_from(["client", "server"])
lanes = st.sampled_from(["shm"] * 4 + list(LANES))  # Only there is memory shared.
frameworks = st.sampled_from(_FRAMEWORKS)
keys = st.sampled_from("aab")
picks = st.integers(0, 99)
has_views = precondition(lambda self: self.twins)


class Memory(stateful.RuleBasedStateMachine):
    address = None
    steps = 0
    _numbers = itertools.count()

    @initialize(lane=lanes)
    def connect(self, lane):
        self.client = tw.connect(self.address, lane=lane)
        self.keeper = Keeper()
        self.twins = {}  # By number: (side, twin).
        self.loans = []  # Unsent, with their twins.
        self.store = {}  # By key: {version: twin}.

    def _fresh(self, size):
        start = next(self._numbers) * 4099 % (MiB // 2)
        return _NOISE[start : start + size].copy()

    def _on(self, side, method, **inputs):
        if side == "server":
            return self.client.call(method, inputs)
        return getattr(self.keeper, method)(**inputs)

    def _note(self, side, twin):
        self.twins[number := next(self._numbers)] = side, twin
        return number

    def _keep(self, side, value, twin):
        self._on(side, "keep", number=self._note(side, twin), value=value)

    def _pick(self, pick):
        number = list(self.twins)[-1 - pick % len(self.twins)]
        return number, *self.twins[number]

    @rule(size=sizes)
    def send(self, size):
        self._keep("server", twin := self._fresh(size), twin)

    @rule(shape=st.lists(sizes, min_size=1, max_size=3), framework=frameworks, pick=picks)
    def receive_and_keep_one(self, shape, framework, pick):
        twins = [self._fresh(size) for size in shape]
        values = self.client.call("tensorwire.echo", {"payload": twins}, framework=framework)
        self._keep("client", values[pick % len(shape)], twins[pick % len(shape)])

    @has_views
    @rule(pick=picks)
    def pass_on(self, pick):
        number, side, twin = self._pick(pick)
        if side == "client":
            self._keep("server", as_array(self.keeper.views[number]), twin.copy())
        else:
            self._keep("client", self.client.call("give", {"number": number}), twin.copy())

    @has_views
    @rule(pick=picks, start=st.sampled_from([0, 1, 4097]), share=picks, drop=st.booleans())
    def slice(self, pick, start, share, drop):
        source, side, twin = self._pick(pick)
        start %= len(twin)
        stop = max(start + 1, len(twin) * (100 - share) // 100)
        number = self._note(side, twin[start:stop])
        self._on(side, "slice", number=number, source=source, start=start, stop=stop)
        if drop:
            self._drop(source)

    @has_views
    @rule(pick=picks, wrapper=st.sampled_from(list(_WRAPPERS)))
    def wrap(self, pick, wrapper):
        number, side, _ = self._pick(pick)
        if side == "client":
            self.keeper.keep(number, _WRAPPERS[wrapper](as_array(self.keeper.views[number])))

    @has_views
    @rule(pick=picks, fill=picks)
    def write(self, pick, fill):
        number, side, twin = self._pick(pick)
        if twin.flags.writeable:
            twin[:] = fill
            self._on(side, "write", number=number, fill=fill)

    @has_views
    @rule(pick=picks)
    def drop(self, pick):
        self._drop(self._pick(pick)[0])

    def _drop(self, number):
        self._on(self.twins.pop(number)[0], "drop", number=number)

    @rule(size=sizes, framework=frameworks)
    def take_loan(self, size, framework):
        loan, twin = self.client.loan(size, "uint8", framework), self._fresh(size)
        as_array(loan.array)[:] = twin
        self.loans.append((loan, twin))

    @precondition(lambda self: self.loans)
    @rule(send=st.booleans(), keep_view=st.booleans())
    def end_loan(self, send, keep_view):
        loan, twin = self.loans.pop(0)
        # While the lender has a view of a loan that has moved, a write by either is undefined.
        twin.flags.writeable = not (send and keep_view)
        if keep_view:
            self._keep("client", loan.array[:], twin)
        if send:
            self._keep("server", loan, twin)
        loan.close()

    @rule(
        size=sizes, framework=frameworks, lender_keeps=st.booleans(), borrower_keeps=st.booleans()
    )
    def borrow(self, size, framework, lender_keeps, borrower_keeps):
        twin = self._fresh(size)
        twin.flags.writeable = not lender_keeps
        inputs = {"value": twin, "number": self._note("server", twin) if lender_keeps else None}
        value = self.client.call("lend", inputs, framework=framework)
        if borrower_keeps:
            self._keep("client", value, twin)

    @rule(key=keys, size=sizes, way=st.sampled_from(["whole", "pairs", "loan", "by the server"]))
    def put(self, key, size, way):
        value = {"x": (twin := self._fresh(size))}
        if way == "loan":
            value["x"] = self.client.loan(size, "uint8")
            value["x"].array[:] = twin
        if way == "by the server":
            version = self.client.call("put", {"key": key, "value": value})
        else:
            version = self.client.put(key, iter(value.items()) if way == "pairs" else value)
        versions = self.store.setdefault(key, {})
        assert version > max(versions, default=0)
        versions[version] = twin
        if len(versions) > _KEEP:
            del versions[min(versions)]

    @rule(key=keys, side=sides, framework=frameworks, oldest=st.booleans(), part=st.booleans())
    def get(self, key, side, framework, oldest, part):
        if not (versions := self.store.get(key)):
            with pytest.raises(tw.NotFoundError):
                self.client.get(key)
        elif side == "server":
            number = self._note(side, versions[max(versions)].copy())
            self.client.call("get", {"key": key, "number": number})
        else:
            version, index = (min if oldest else max)(versions), np.s_[7:] if part else np.s_[:]
            select = {"x": index} if part else None
            value = self.client.get(key, version=version, select=select, framework=framework)
            self._keep(side, value["x"], versions[version][index].copy())

    @rule(key=keys, way=st.sampled_from(["whole", "pairs", "by the server"]), drop=st.booleans())
    def read_and_outlive(self, key, way, drop):
        """A version's memory can be reused only once later ones have pushed it out."""
        self.put(key, _SIZES[-1], way)
        self.get(key, "client", "numpy", oldest=False, part=False)
        if drop:
            self.drop(0)
        for _ in range(_KEEP):
            self.put(key, _SIZES[-1], way)

    @precondition(lambda self: self.store)
    @rule(pick=picks)
    def delete(self, pick):
        self.client.delete(key := sorted(self.store)[pick % len(self.store)])
        del self.store[key]

    @rule()
    def churn(self):
        """Overwrite whatever the pools take to be free."""
        for size in _SIZES[2:]:
            loan = self.client.loan(size, "uint8")
            loan.array[:] = 255
            self.client.call("lend", {"value": loan})
        self.client.call("tensorwire.echo", {"payload": [self._fresh(size) for size in _SIZES]})
        for key in "ab":
            for way in ("whole", "pairs") if key in self.store else ():
                self.put(key, _SIZES[-1], way)

    @rule()
    def let_pools_shrink(self):
        time.sleep(3 * steward.IDLE_PERIOD)

    @rule(lane=lanes, close=st.booleans())
    def reconnect(self, lane, close):
        if close:
            self.client.close()
        self.client = tw.connect(self.address, lane=lane)

    @has_views
    @rule(side=sides)
    def fork(self, side):
        self._on(side, "fork")

    @rule(side=sides)
    def join(self, side):
        self._on(side, "join")

    @invariant()
    def every_view_equals_its_twin(self):
        Memory.steps += 1
        found = self._on("client", "digests") | self._on("server", "digests")
        assert found == {number: zlib.crc32(twin) for number, (_, twin) in self.twins.items()}
        assert all(np.array_equal(as_array(loan.array), twin) for loan, twin in self.loans)
        kept = {key: about["versions"] for key, about in self.client.keys().items()}
        assert kept == {key: list(versions) for key, versions in self.store.items()}

    def teardown(self):
        """With the last view gone, all of it returns."""
        if not hasattr(self, "client"):
            return
        with self.client:
            for number in list(self.twins):
                self._drop(number)
            for key in self.store:
                self.client.delete(key)
            self.loans.clear()
            for side in ("client", "server"):
                self._on(side, "join")
            eventually(self._all_has_returned, timeout=30)

    def _all_has_returned(self):
        pools = self.client.stats()["pools"].values()
        return not tw.memory_stats()["in_use"] and not any(pool["in_use"] for pool in pools)


def explore(examples, seed_value):
    hasten(HASTE)
    gc.disable()
    options = settings(
        max_examples=examples,
        stateful_step_count=50,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Threads take part, so a failure need not come again to shrink.
        suppress_health_check=list(HealthCheck),
    )
    with ServerProcess("keeper", store=["1GiB", _KEEP]) as server:
        Memory.address = server.address
        stateful.run_state_machine_as_test(seed(seed_value)(Memory), settings=options)
    print(f"model: {Memory.steps:,} steps in {examples:,} examples")


if __name__ == "__main__":
    explore(*map(int, sys.argv[1:]))

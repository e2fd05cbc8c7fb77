"""The numbers of a store's versions: those that it picks, and those that a writer gives."""

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.server import catalog

from .harness import MiB, ServerProcess, random_bytes

# Each goes to the store another way: packed, in a vault, in pieces, and as a stream.
VALUES = [
    lambda: 1,
    lambda: random_bytes(2 * MiB),
    lambda: [random_bytes(9)] * 2,
    lambda: iter([("a", random_bytes(9))]),
]


def test_picked_versions_rise_across_a_restart(lane):
    with ServerProcess(store=["1MiB"]) as first, tw.connect(first.address, lane=lane) as client:
        numbers = [client.put(key, 1) for key in "aab"]
    with ServerProcess(store=["1MiB"]) as second, tw.connect(second.address, lane=lane) as client:
        numbers += [client.put(key, 2) for key in "aab"]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] < 2**53


def test_picked_versions_rise_while_the_clock_stands_or_goes_back(monkeypatch):
    store = tw.Store()
    first = store.put("k", 1)
    monkeypatch.setattr(catalog, "time_ns", lambda: 5000)
    store.delete("k")
    assert [store.put("k", 1), store.put("k", 1)] == [first + 1, first + 2]


def test_a_given_version_must_rise(any_store, key):
    for step, value in enumerate(VALUES):
        assert any_store.put(key, value(), version=np.int64(10 * step)) == 10 * step
        for stale in {0, 10 * step}:
            with pytest.raises(tw.InvalidArgumentError, match=f"at version {10 * step}, so vers"):
                any_store.put(key, value(), version=stale)
    assert list(any_store.get(key, version=30)) == ["a"]
    assert any_store.put(key, "picked") > 30
    any_store.delete(key)
    assert any_store.put(key, "again", version=0) == 0
    assert any_store.get(key, version=0) == "again"


def test_the_store_picks_no_version_below_one_that_was_given(any_store, key):
    assert any_store.put(key, "last", version=2**63 - 1) == 2**63 - 1
    with pytest.raises(tw.InvalidArgumentError, match="beyond the numbers that the store picks"):
        any_store.put(key, "picked")
    assert any_store.get(key) == "last"
    assert any_store.put(key + " other", 1) < 2**53


def test_a_version_that_is_no_int_of_63_bits_is_refused(any_store, key):
    for wrong in (-1, 2**63, 10**5000, 1.0, "1", True):
        with pytest.raises(tw.InvalidArgumentError, match="a version must be an int"):
            any_store.put(key, 1, version=wrong)
    assert key not in any_store.keys()


def test_a_plain_caller_may_give_a_version(client, key):
    assert client.call("tensorwire.put", {"key": key, "value": 1, "version": 5}) == 5
    for wrong in (5, -1, "6", np.arange(2)):
        with pytest.raises(tw.InvalidArgumentError, match="version"):
            client.call("tensorwire.put", {"key": key, "value": 2, "version": wrong})
    assert client.get(key) == 1

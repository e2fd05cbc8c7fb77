"""Targets that share memory all read as what was sent, or none of them is written."""

import numpy as np
import pytest
import tensorwire as tw
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from tensorwire.transport.overlap import Overlaps
from tensorwire.transport.tensor import view_of

from .harness import MiB, echo, random_bytes

SIZES = pytest.mark.parametrize("size", [8, 2 * MiB])


@SIZES
def test_one_tensor_under_two_names_takes_only_equal_values(any_store, key, size):
    tied, first = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    into = {"first": first, "emb": tied, "head": tied}
    sent = random_bytes(size)
    different = sent.copy()
    different[-1] ^= 1
    any_store.put(key, {"first": sent + 1, "emb": sent, "head": different})
    with pytest.raises(tw.InvalidArgumentError, match=r'into\["emb"\] and into\["head"\]') as error:
        any_store.get(key, into=into)
    assert "partly" not in str(error.value)
    assert (first.any(), tied.any()) == (False, False)
    for head in (sent, sent.copy()):
        tied[:] = 0
        any_store.put(key, {"first": sent + 1, "emb": sent, "head": head})
        assert any_store.get(key, into=into)["head"] is tied
        assert np.array_equal([first, tied], [sent + 1, sent])


@SIZES
def test_targets_that_overlap_in_part(client, size):
    memory, sent = np.zeros(3 * size, np.uint8), random_bytes(3 * size)
    into = [memory[: 2 * size], memory[size:].view(np.int32)]
    with pytest.raises(tw.InvalidArgumentError, match=r"into\[0\] and into\[1\]: they share"):
        echo(client, [sent[: 2 * size], sent[: 2 * size].view(np.int32)], into=into)
    assert not memory.any()
    echo(client, [sent[: 2 * size], sent[size:].view(np.int32)], into=into)
    assert np.array_equal(memory, sent)


def test_a_target_that_overlaps_itself(client):
    memory = np.zeros(5, np.int64)
    windows = as_strided(memory, (3, 3), (8, 8))
    with pytest.raises(tw.InvalidArgumentError, match=r"^into: its elements share memory"):
        echo(client, np.arange(9).reshape(3, 3), into=windows)
    assert not memory.any()
    echo(client, np.add.outer(range(3), range(3)), into=windows)
    assert memory.tolist() == [0, 1, 2, 3, 4]


def test_equal_means_the_same_bits(client):
    tied = np.ones(1)
    echo(client, [np.array([np.nan]), np.array([np.nan])], into=[tied, tied])
    with pytest.raises(tw.InvalidArgumentError, match="share memory"):
        echo(client, [np.array([0.0]), np.array([-0.0])], into=[tied, tied])
    assert np.isnan(tied[0])


def test_interleaved_targets_share_nothing(client):
    cache = np.zeros((3, 2000, 2), np.int32)
    into = [cache[:, column, half] for column in range(2000) for half in (0, 1)]
    views = {(index,): view_of(array) for index, array in enumerate(into)}
    assert Overlaps.among(views).contested(views) == []  # So they need no comparison.
    sent = np.arange(cache.size, dtype=np.int32).reshape(cache.shape)
    echo(client, list(sent.reshape(3, -1).T), into=into)
    assert np.array_equal(cache, sent)


def test_a_target_that_is_tied_to_one_that_came_counts_as_filled(any_store, key):
    sent, weight = np.arange(6.0).reshape(2, 3), np.zeros((2, 3))
    any_store.put(key, {"emb": sent})
    with pytest.raises(tw.InvalidArgumentError, match=r'into\["more"\]: no tensor came'):
        any_store.get(key, into={"emb": (both := np.zeros((4, 3)))[:2], "more": both})
    any_store.get(key, into={"head": weight, "emb": weight, "decoder": weight.T})
    assert np.array_equal(weight, sent)


@SIZES
def test_the_inputs_of_a_call_may_be_its_targets(client, size):
    a, b = random_bytes(size, 1).copy(), random_bytes(size, 2).copy()
    echo(client, [a, b], into=[b, a])
    assert np.array_equal([a, b], [random_bytes(size, 2), random_bytes(size, 1)])
    client.submit("echo", {"value": a[::-1]}, into=a).result()
    assert np.array_equal(a, random_bytes(size, 2)[::-1])


_AXES = st.lists(st.tuples(st.integers(1, 3), st.integers(-12, 12).filter(bool)), max_size=3)
_LAYOUT = st.tuples(st.sampled_from(["u1", "<u2", ">u2"]), st.integers(80, 110), _AXES)


@settings(max_examples=400)
@given(st.lists(_LAYOUT, min_size=1, max_size=4), st.booleans())
def test_any_layouts_are_refused_exactly_when_they_cannot_hold_the_values(layouts, agree):
    def lay_out(memory):
        return [
            np.ndarray([n for n, _ in axes], dtype, memory, start, [step for _, step in axes])
            for dtype, start, axes in layouts
        ]

    sent = [
        lay_out(random_bytes(200, 0 if agree else index))[index].copy()
        for index in range(len(layouts))
    ]
    if not agree:
        sent = [np.flip(array).copy() if array.ndim else array for array in sent]
    model = lay_out(np.zeros(200, np.uint8))
    for target, array in zip(model, sent, strict=True):
        target[...] = array
    store, memory = tw.Store("1MiB"), np.zeros(200, np.uint8)
    store.put("key", sent)
    if all(map(np.array_equal, model, sent)):
        store.get("key", into=lay_out(memory))
        assert all(map(np.array_equal, lay_out(memory), sent))
    else:
        with pytest.raises(tw.InvalidArgumentError, match="share memory"):
            store.get("key", into=lay_out(memory))
        assert not memory.any()


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (np.lib.stride_tricks.as_strided(np.zeros(1), [5], [0]), "expanded or broadcast"),
        (np.frombuffer(bytes(40)), "read-only"),
        (np.array(["a"] * 5, object), "strings"),
    ],
)
def test_a_target_that_cannot_be_written_is_refused_with_the_cause(server, target, cause):
    with tw.connect(server.address) as client, pytest.raises(tw.InvalidArgumentError, match=cause):
        client.call("echo", {"value": np.ones(5)}, into=target)

"""No byte of a pool is handed out twice, whatever is trimmed in between."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tensorwire.transport.memory.private import PrivateArena
from tensorwire.transport.memory.ranges import Ranges
from tensorwire.transport.steward import IDLE_PERIOD

from .harness import MiB, eventually

SIZE = 32
offsets = st.integers(0, SIZE)


@given(st.lists(st.tuples(st.sampled_from(["take", "give", "cut"]), offsets, offsets), min_size=9))
def test_ranges_agree_with_a_set_of_free_bytes(steps):
    ranges, free, held = Ranges(SIZE), set(range(SIZE)), []
    for verb, first, second in steps:
        if verb == "take":
            size = first % 8 + 1
            start = next((at for at in range(SIZE) if free >= set(range(at, at + size))), -1)
            assert ranges.take(size) == start
            taken = [(start, start + size)] * (start >= 0)
        elif verb == "cut":
            taken = ranges.cut(first, second)
            bytes_taken = [at for pair in taken for at in range(*pair)]
            assert bytes_taken == sorted(free & set(range(first, second)))
        else:
            taken = []
            if held:
                ranges.give(*(pair := held.pop(first % len(held))))
                free |= set(range(*pair))
        held += taken
        free -= {at for pair in taken for at in range(*pair)}
        assert ranges.below(SIZE) == len(free)


def test_a_trimmed_hole_below_a_kept_tensor_is_handed_out_once():
    arena, now = PrivateArena(), 0.0
    arena.enlisted = True  # This test tends it, on a clock of its own.

    def let_a_period_pass():
        nonlocal now
        arena.tend(now := now + IDLE_PERIOD)

    first, hole, kept = (arena.allocate(MiB) for _ in range(3))
    del hole
    for _ in range(3):
        let_a_period_pass()
    eventually(lambda: arena._current.free.below(3 * MiB) == MiB)
    del first
    arena.allocate(MiB // 2)
    high = arena.allocate(4 * MiB)
    let_a_period_pass()
    blocks = [kept, high, *(arena.allocate(MiB // 2) for _ in range(8))]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(blocks) for b in blocks[:i])

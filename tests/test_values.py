"""Promise 1: a value arrives bit for bit, or an error names the cause and the place."""

import collections
import enum
import types
import zlib

import numpy as np
import pytest
import tensorwire as tw
from hypothesis import given
from hypothesis import strategies as st
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.transport import dtypes, limits
from tensorwire.transport.columns import join
from tensorwire.transport.encode import encode
from tensorwire.transport.head import read_head
from tensorwire.transport.spelled import spell_out
from tensorwire.transport.template import Template

from .harness import GiB, KiB, MiB, assert_same, echo, random_bytes, served

NUMERIC = [dtype for dtype in dtypes.TABLE if dtype.itemsize]


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(NUMERIC))
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    shape += draw(st.sampled_from([[], [], [700], [9000]]))
    data = random_bytes(int(np.prod(shape)) * dtype.itemsize, draw(st.integers(0, 99)))
    array = (data & 1 if dtype.name == "bool" else data).view(dtype.numpy).reshape(shape)
    steps = [slice(None, None, draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape]
    return array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))


def object_arrays(elements):
    return st.lists(elements, max_size=4).map(lambda items: np.array(items, object))


VALUES = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(),
        st.floats(),
        st.text(),
        st.binary(),
        st.text(max_size=3).map(lambda text: text * 20_000),
        st.binary(max_size=3).map(lambda data: data * 300),
        object_arrays(st.text()),
        object_arrays(st.binary()),
        arrays(),
    ),
    lambda inner: st.one_of(
        st.lists(inner, max_size=5),
        st.lists(inner, max_size=5).map(tuple),
        st.dictionaries(st.text() | st.integers(-(2**63), 2**63 - 1), inner, max_size=5),
    ),
    max_leaves=15,
)


@given(value=VALUES)
def test_any_value_comes_back_the_same(client, value):
    assert_same(echo(client, value), value)


def alike(inner):
    """From a strategy of strategies, one whose values all have the same structure."""
    return st.one_of(
        inner.map(lambda items: st.lists(items, max_size=3)),
        inner.map(lambda items: st.lists(items, max_size=3).map(tuple)),
        st.dictionaries(st.text(max_size=2), inner, max_size=3).map(
            lambda fields: st.tuples(*fields.values()).map(
                lambda row: dict(zip(fields, row, strict=True))
            )
        ),
    )


SCALARS = [st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary()]
SCALARS += [st.one_of(*SCALARS, st.lists(st.one_of(SCALARS), max_size=2))]
TABLES = st.recursive(st.sampled_from(SCALARS), alike, max_leaves=4).flatmap(
    lambda rows: st.lists(rows, min_size=1, max_size=4)
)


@given(rows=TABLES, repeats=st.sampled_from([16, 600]))
def test_a_long_list_of_like_values_comes_back_the_same(client, rows, repeats):
    value = [rows * repeats, {f"é{index}": row for index, row in enumerate(rows * repeats)}]
    assert_same(echo(client, value), value)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (1, True),
        (1, 1.0),
        (1, 2**63),
        (0.5, None),
        ("a", b"a"),
        ("a", "\0"),
        ("a", "é" * 300),
        ([1], (1,)),
        ([1], [np.ones(2)]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a": 1}, {"a": 1, "b": 2}),
        ({1: 1}, {1: 2}),
        ({}, {}),
    ],
)
def test_the_odd_one_in_a_long_list_is_kept(client, usual, odd):
    for value in ([odd, *[usual] * 600], [*[usual] * 600, odd]):
        assert_same(echo(client, value), value)
        by_name = {str(index): item for index, item in enumerate(value)}
        assert_same(client.call("anything", by_name), by_name)
        assert_same(echo(client, by_name | {7: usual}), by_name | {7: usual})


def test_columns_do_not_lower_the_limit_of_items(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 302)
    value = [{str(index): index for index in range(150)}] * 2
    message = encode(("item",), value)
    assert read_head(message.head).plan.build([message.inline], None) == value


@pytest.mark.parametrize("row", [{"a": {"b": 1}, "c": 2}, {"a": [{"b": 1}]}, {"a": (None, 1)}])
def test_mappings_in_columns_are_counted_before_they_are_made(monkeypatch, row):
    def footprint(count):
        return read_head(encode(("item",), [row] * count).head).plan.footprint

    assert (footprint(200) - footprint(100)) / 100 >= 64 + 192 * repr(row).count("{")
    head = encode(("item",), [row] * 1000).head
    monkeypatch.setattr(limits, "MAX_VALUES", 2500)
    with pytest.raises(tw.ResourceExhaustedError, match="more items than the limit"):
        _ = read_head(head).plan


@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("rows", [[1, 2], [3]]),
        ("rows", [[1], 5]),
        ("rows", []),
        ("pairs", [[1, 2], ["a", "a"]]),
        ("pairs", [[1], [1]]),
        ("pairs", [[1], []]),
        ("lists", [[2], [1]]),
        ("lists", [[-1, 2], [1]]),
        ("tuples", [[1.0], [1]]),
        ("tuples", [[1]]),
        ("mixed", [[1, 1], [5]]),
        ("mixed", [[2], [5]]),
        ("mixed", [[-1], [5]]),
        ("mixed", []),
    ],
)
def test_columns_that_do_not_fit_are_refused(kind, columns):
    with pytest.raises(tw.InvalidArgumentError, match=f"columns of its {kind} do not fit"):
        join(kind, "ab"[: len(columns)], columns)


def test_lists_that_come_in_columns_share_nothing(client):
    rows = echo(client, [{"box": []}] * 20)
    rows[0]["box"].append(1)
    assert rows[1] == {"box": []}


def test_one_structure_carries_changing_shapes_and_plain_values(client):
    for step, size in enumerate([3, 3, 3, 0, 30_000, 70_000, 3, 70_000, 5]):
        arrays = {"x": random_bytes(size, step), "y": np.full((1,) * step, step)}
        value = {"step": step, "text": "é" * 40 * step, **arrays, "done": step > 4, "t": step / 3}
        assert_same(echo(client, value), value)


def test_values_that_compare_equal_are_not_taken_for_each_other(client):
    nan = np.uint64(0x7FF8_0000_0000_0123).view(np.float64).item()
    for value in (1, True, 1.0, 0.0, -0.0, nan, -1, -2, "a", b"a", [1], (1,), {1: 1}, {"1": 1}):
        assert_same(echo(client, value), value)
    with pytest.raises(tw.InvalidArgumentError, match="not a bool"):
        echo(client, {True: 1})


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (1, 1, 7), (1,) * limits.MAX_RANK])
def test_shape_and_dtype_are_kept(client, shape):
    for dtype in NUMERIC:
        array = np.ones(shape, dtype.numpy)
        assert_same(echo(client, array), array)


def test_every_bit_pattern_of_the_narrow_floats_is_kept(client):
    for dtype in NUMERIC:
        if "float" in dtype.name and dtype.itemsize <= 2:
            array = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype.numpy)
            assert_same(echo(client, [array, array[::-1]]), [array, array[::-1]])


@pytest.mark.parametrize("scale", [1, 40_000, 300_000])
def test_any_layout_is_equal_by_index(client, scale):
    base = np.arange(24 * scale, dtype=np.int32).reshape(1, 2, 4, 3 * scale)
    views = [
        base.transpose(3, 1, 0, 2),
        base[:, ::-1, ::2, ::-1],
        np.asfortranarray(base),
        np.broadcast_to(base, (2, *base.shape)),
        np.frombuffer(b"." + base.tobytes(), np.int32, offset=1),
    ]
    assert_same(echo(client, views), views)


@pytest.mark.parametrize("repeats", [1, 5000, 1_000_000])
def test_big_endian_arrives_as_the_same_numbers(client, repeats):
    array = np.array([1, 256] * repeats, ">u4")
    assert_same(echo(client, [array, array]), [array.astype(np.uint32)] * 2)


def test_text_and_bytes_are_unchanged(client):
    text = np.array([["", "crème"], ["漢字", "🙂\0"]], object)
    blob = random_bytes(5 * MiB).tobytes()
    value = [text, np.array([blob, b"", b"\xff\0"], object), blob, "é" * (3 * MiB)]
    assert_same(echo(client, value), value)
    for array in (np.array([["a", "é"]]), np.array([b"a", b"\xff"]), np.array(["a"], "T")):
        assert_same(echo(client, array), array.astype(object))


def test_text_may_have_every_dimension(client):
    text = np.full([1] * limits.MAX_RANK, "é", object)
    assert_same(echo(client, text), text)


def test_numbers_too_long_to_print_are_refused(client):
    for shape in ([10**5000], [10**5000, "a"]):
        with pytest.raises(tw.InvalidArgumentError, match="shape"):
            client.loan(shape, "uint8")
    with pytest.raises(tw.InvalidArgumentError, match="not a size"):
        tw.Store("9" * 400)


def test_int_keys_that_were_chosen_to_collide_are_refused():
    size, chain = 1 << 18, [0]  # CPython ends up probing from slot i to slot 5 * i + 1.
    while len(chain) < size * 2 // 5:
        chain.append((5 * chain[-1] + 1) % size)
    taken, keys = set(chain), list(chain)
    for key in range(size, 16 * size):
        slot, rest = key % size, key
        while slot in taken and rest:
            rest >>= 5
            slot = (5 * slot + 1 + rest) % size
        if slot in taken and len(keys) < size * 2 // 3:
            keys.append(key)

    def template(keys):
        frame = pb.Frame(item={"value": {"mapping": {"items": [{"index": key} for key in keys]}}})
        return Template(frame, "item", False)

    assert len(template(range(len(keys))).slots) == len(keys) + 1
    with pytest.raises(tw.InvalidArgumentError, match="keys collide"):
        template(keys)


def test_subclasses_arrive_as_their_plain_type(client):
    point = collections.namedtuple("Point", "x y")(1, 2)
    level, colour = enum.IntEnum("Level", "LOW").LOW, enum.Enum("C", {"R": "red"}, type=str).R
    sent = [point, collections.OrderedDict(b=1, a=2), types.MappingProxyType({level: colour})]
    assert_same(echo(client, sent), [(1, 2), {"b": 1, "a": 2}, {1: "red"}])
    scalars = [np.float64(1.5), np.int8(-3), np.True_]
    assert_same(echo(client, [*scalars, np.str_("a")]), [*scalars, "a"])


def test_a_spelled_out_frame_has_its_plain_values_once():
    message = spell_out(encode(("result", True), [np.uint8(7), "text", 5]))
    _, text, number = pb.Frame.FromString(message.head).response.outputs.list.items
    assert (message.inline, text.text, number.integer) == (b"\x07", "text", 5)


def test_a_lazy_mapping_is_read_once(client):
    reads = collections.Counter()

    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            reads[key] += 1
            return np.arange(3)

    assert len(echo(client, Lazy.fromkeys(map(str, range(100))))) == 100
    assert set(reads.values()) == {1}


def test_any_name_can_be_an_input(client):
    inputs = {"observation/image": 1, "": 2, "self": 3, "function": 4, "größe": 5}
    assert_same(client.call("anything", inputs), inputs)


def test_many_small_tensors_arrive(client):
    value = [np.full(index % 1500, index, np.int32) for index in range(12_000)]
    assert_same(echo(client, value), value)


def test_sizes_at_each_threshold_arrive(client):
    for edge in (60 * KiB, 64 * KiB, MiB, 3 * MiB, 4 * MiB):
        for size in (edge - 1, edge, edge + 1):
            assert_same(echo(client, random_bytes(size)), random_bytes(size))


def test_over_4_gib_needs_no_setting(lane):
    """One size past both the 2 GiB of protobuf and the 4 GiB of a 32-bit length."""
    array = np.zeros(4 * GiB + 1, np.uint8)  # Untouched pages cost nothing.
    array[:: 64 * MiB] = np.arange(1, 66)
    with served(lane) as (_, client):
        assert client.call("checksum", {"value": array}) == zlib.crc32(array)


def test_a_result_over_2_gib_needs_no_setting(lane):
    with served(lane) as (_, client):
        result = client.call("full", {"size": 2 * GiB + 1, "fill": 7})
    assert (result.shape, result.min(), result.max()) == ((2 * GiB + 1,), 7, 7)


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def cycle(width=1):
    value = []
    value += [value] * width
    return value


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        ({"obs": [0, 1, {2}]}, tw.InvalidArgumentError, r'\["obs"\]\[2\]: cannot send a set'),
        (np.array([object()]), tw.UnsupportedError, ": cannot convert an array of object"),
        (np.array(["a", b"b"], object), tw.UnsupportedError, ": cannot convert .* bytes, str"),
        (np.zeros(1, "M8[s]"), tw.UnsupportedError, r": cannot convert datetime64\[s\] to"),
        (np.zeros(1, np.longdouble), tw.UnsupportedError, ": cannot convert float128 to"),
        (np.zeros(1, "i4,f4"), tw.UnsupportedError, ": cannot convert"),
        (np.ma.array([1], mask=True), tw.UnsupportedError, ": cannot convert a masked array"),
        ({1.5: 0}, tw.InvalidArgumentError, ": a key must be a str or an int, not a float"),
        ({2**64: 0}, tw.InvalidArgumentError, r"\[18446744073709551616\]: an int key must fit"),
        (["\ud800"], tw.InvalidArgumentError, r"\[0\]: the text is not valid Unicode"),
        (["\ud800" * 999], tw.InvalidArgumentError, r"\[0\]: the text is not valid Unicode"),
        ([*"a" * 20, "\ud800"], tw.InvalidArgumentError, r"\[20\]: the text is not valid"),
        ([{"a": 1}] * 20 + [{"a": {1}}], tw.InvalidArgumentError, r'\[20\]\["a"\]: cannot send'),
        ([nested(limits.MAX_DEPTH - 1)] * 20, tw.InvalidArgumentError, r"(\[0\])+: nesting"),
        (cycle(20), tw.InvalidArgumentError, r"(\[0\])+: nesting"),
        (nested(limits.MAX_DEPTH), tw.InvalidArgumentError, r"(\[0\])+: nesting .* limit of 32"),
        (cycle(), tw.InvalidArgumentError, r"(\[0\])+: nesting"),
    ],
    ids=lambda value: "",
)
def test_what_is_no_value_is_refused_at_its_place(client, value, kind, message):
    with pytest.raises(kind, match=r'^inputs\["value"\]' + message) as caught:
        echo(client, value)
    assert not caught.value.may_have_run
    assert echo(client, nested(limits.MAX_DEPTH - 1)) == nested(limits.MAX_DEPTH - 1)


def test_past_a_limit_of_size_the_call_is_refused(client):
    for value, message in (
        ([None] * (limits.MAX_VALUES + 1), "more items than the limit of 4,000,000"),
        ([[0] * 2001] * 2000, "more items than the limit of 4,000,000"),
        ([np.zeros(())] * (limits.MAX_TENSORS + 1), "more tensors than the limit of 250,000"),
        ({"k" * limits.MAX_HEADER: 0}, "header is over the limit of 64 MiB"),
        ([{"k" * MiB: np.zeros(())}] * 100_000, "header is over the limit of 64 MiB"),
    ):
        with pytest.raises(tw.ResourceExhaustedError, match=message):
            echo(client, value)
    assert echo(client, {"k" * 5 * MiB: 0}) == {"k" * 5 * MiB: 0}


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((1025, 1024), "float32", (1, 0)),
        ((701, 750), ">i2", (1, 0)),
        ((3, 500, 301), "uint8", (1, 2, 0)),
        ((3, 200, 64, 9), "float64", (0, 2, 3, 1)),
    ],
)
def test_large_permuted_tensors_arrive_by_index(client, shape, dtype, axes):
    array = np.random.default_rng(0).integers(0, 255, shape).astype(dtype).transpose(axes)
    for value in (array, array[..., ::-1]):
        assert np.array_equal(echo(client, value), value)
        assert np.array_equal(
            echo(client, value, into=np.zeros_like(value, value.dtype.name)), value
        )

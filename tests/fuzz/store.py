"""The built-in methods of a real server: the store's, and the one that fills a slot."""

import contextlib
from dataclasses import dataclass, field

import numpy as np
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.transport import builtin, selection
from tensorwire.transport.packed import pack
from tensorwire.transport.upload import Upload

from ..harness import MiB, assert_same, eventually
from . import wire
from .oracle import check_value

_STORE = tw.Store(4 * MiB, keep=2)
_SERVER = tw.Server(":0", store=_STORE, max_memory=wire.MAX_MEMORY).start()
_CLIENT = tw.connect(_SERVER.address, lane="shm")
_UNARY = builtin.PUT, builtin.PUT_PIECES, builtin.GET, builtin.READ, builtin.INSPECT, builtin.DELETE
_IDS = bytes(range(2 * builtin.WRITE_ID_SIZE))


@dataclass
class Call:
    method: int
    inputs: dict

    @classmethod
    def of(cls, method, **inputs):
        return cls(_UNARY.index(method), inputs)

    def run(self):
        check_value(_CLIENT.call(_UNARY[self.method % len(_UNARY)], self.inputs))


@dataclass
class Pieces:
    inputs: dict
    items: list[dict]

    def run(self):
        _converse(builtin.UPLOAD, self.inputs, self.items)


@dataclass
class PackedPut:
    """Zeros follow `image`, up to `size`. `changes` replace the inputs that this makes."""

    head: wire.Head
    inline: bytes
    offsets: list[int]
    image: bytes
    size: int
    changes: dict = field(default_factory=lambda: {"key": "k"})

    @classmethod
    def of(cls, value):
        inputs, image = _packed(value)
        head, start = wire.Head.of(inputs["head"]), bytes(image).rstrip(b"\0")
        return cls(head, inputs["inline"], inputs["offsets"], start, len(image))

    def run(self):
        inputs, image = _packed(np.zeros(max(0, min(self.size, 2 * MiB)), np.uint8))
        start = np.frombuffer(self.image[: len(image)], np.uint8)
        image[: len(start)] = start
        inputs |= {"head": bytes(self.head), "inline": self.inline, "offsets": self.offsets}
        _CLIENT.call(builtin.PUT_PACKED, inputs | self.changes)


def _packed(value):
    """The inputs, and their image. That of a large value is in a vault."""
    inputs, fill = pack("fuzz", value)
    if fill is None:
        return inputs, inputs["image"]
    fill()
    return inputs, inputs["image"].view.array


@dataclass
class Fill:
    inputs: dict
    items: dict
    exact: bool

    def run(self):
        bound = {"shape": (2, 3)} if self.exact else {"max_shape": (128, 128)}
        slot = _SERVER.expect(dtype="float32", **bound)
        secret = pb.SlotDescriptor.FromString(slot.descriptor).secret
        _converse(builtin.FILL, {"secret": secret} | self.inputs, self.items.values())
        assert_same(slot.wait(0), next(iter(self.items.values())))


def _converse(method, inputs, items):
    with _CLIENT.duplex(method, inputs) as stream:
        for item in items:
            stream.send(item)
        stream.done_sending()
        list(stream)


def _upload(value):
    """As the server would receive it."""
    upload = Upload(value)
    items = list(map(wire.carried, upload.items()))
    return Pieces({"key": "k", "size": upload.size, "nbytes": upload.nbytes}, items)


def seeds():
    x, large = wire.SMALL, wire.LARGE
    value = {"x": x, "tied": x, "words": wire.WORDS, 3: [1 << 70, "é", {"b": np.int8(1)}]}
    pairs = {"a": large, "b": large, "x": x}.items()
    halves = _upload({"x": x})
    halves.items[0]["pieces"] = [[x[0], [2, 3], None], [x[1], None, None]]
    puts = [
        _upload(value),
        _upload(iter(pairs)),
        halves,
        Call.of(builtin.PUT, key="k", value=value, version=1),
    ]
    puts += [Call.of(builtin.PUT_PIECES, key="k", size=4096, items=_upload(value).items)]
    value = {"x": x, "words": wire.WORDS, "long": "é" * 300, "a": wire.MEDIUM}
    puts += [PackedPut.of(value), PackedPut.of(value | {"vault": np.zeros(MiB, np.uint8)})]
    reads = [
        Call.of(builtin.READ, key="k", select=selection.to_wire({"x": np.s_[..., ::-1]})),
        Call.of(builtin.READ, key="k", select={"x": [1], "words": [[0, 1, None]]}, copy=False),
        Call.of(builtin.GET, key="k", version=None, select=["x"]),
        Call.of(builtin.INSPECT, key="k", version=1),
        Call.of(builtin.DELETE, key="k", ids=_IDS),
    ]
    bare = Call.of(builtin.PUT, key="k", value=x)
    return [
        *([put] for put in puts),
        *([put, read] for put in (puts[3], puts[5]) for read in reads),
        [bare, bare, bare, Call.of(builtin.READ, key="k", select=selection.to_wire(np.s_[1:, 0]))],
        [Fill({"shape": [2, 3], "dtype": "float32"}, {"first": x}, True)],
        [Fill({"shape": [128, 128], "dtype": "float32"}, {"first": large}, False)],
    ]


_PUT = Call.of(builtin.PUT, key="k", value={"x": wire.SMALL})
ONCE_FAILED = [
    [_PUT, Call.of(builtin.READ, key="k", version=10**5000)],
    [_PUT, Call.of(builtin.READ, key="k", select={"x": [1 << 63]})],
    [_PUT, Call.of(builtin.READ, key="k", select=["x"], copy=wire.WORDS)],
    [Pieces({"key": "k", "nbytes": 10**5000}, [])],
    [Fill({"shape": [2, 3], "dtype": 10**5000}, {}, True)],
]


@contextlib.contextmanager
def _may_be_refused():
    """Not with a RemoteError, which is what any other exception of a built-in method becomes."""
    try:
        yield
    except tw.RemoteError:
        raise
    except tw.Error:
        pass


def run(case):
    try:
        for step in case:
            with _may_be_refused():
                step.run()
        # What a store has accepted it must be able to give, but it does not read a packed value.
        unread = [tw.InvalidArgumentError] * (PackedPut in map(type, case))
        for key in _STORE.keys():
            with contextlib.suppress(*unread):
                assert_same(_CLIENT.get(key), _STORE.get(key))
                _STORE.inspect(key)
    finally:
        eventually(lambda: _CLIENT.call(builtin.STATS)["calls"] == 0)
        for key in _STORE.keys():
            _STORE.delete(key)
    assert _STORE.used == 0
    eventually(lambda: _CLIENT.call(builtin.STATS)["held"] == 0)

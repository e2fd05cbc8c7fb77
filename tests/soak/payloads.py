"""Values that any process can make again from a label, and so can check."""

import functools
from collections import deque
from random import Random

import numpy as np

from ..harness import KiB, MiB, assert_same, random_bytes

_NOISE = random_bytes(8 * MiB)
_NOISE.flags.writeable = False
_DTYPES = [np.dtype(name) for name in ("u1", "i2", "f2", "f4", "i8", "f8", "c16")]
_KEPT = 64
_ABANDONED = 8
_SCRIBBLE = 77

# The largest size of each class of tensors, and how often that class is picked.
USUAL = (64, 4 * KiB, 70 * KiB, 300 * KiB, 6 * MiB), (600, 335, 45, 19, 1)
LENT = (4 * KiB, 70 * KiB, 300 * KiB, 6 * MiB), (300, 200, 496, 4)
STORED = (4 * KiB, 300 * KiB, 3 * MiB), (850, 120, 30)
LARGE = (300 * KiB, 6 * MiB), (700, 300)


def make(label, sizes=USUAL):
    """Its arrays are read-only. A label is a tuple of ints."""
    salt = hash(label) >> 8
    # Most values have one of a few structures, which both sides then remember.
    return _recurring(salt % 61, sizes)(salt) if salt & 768 else _value(Random(salt), sizes)(salt)


def make_tensor(label, sizes=USUAL):
    salt = hash(label) >> 8
    return _tensor(Random(salt), sizes)(salt)


def make_several(label):
    """Tensors that are each large enough for a block of their own, more often than not."""
    return [make_tensor((*label, index), LENT) for index in range(4)]


@functools.cache
def _recurring(seed, sizes):
    return _value(Random(seed), sizes)


def _value(random, sizes, depth=0):
    """A function from a salt to a value. The salt picks the bytes of its tensors."""
    pick = random.random()
    if pick < 0.35 - 0.15 * depth:
        items = [_value(random, sizes, depth + 1) for _ in range(random.randrange(5))]
        if kind := random.choice([list, tuple, None, None]):
            return lambda salt: kind(item(salt) for item in items)
        keys = random.sample(["a", "b/c", "é", "", 0, -7, f"k{random.random()}"], len(items))
        return lambda salt: {key: item(salt) for key, item in zip(keys, items, strict=True)}
    if pick < 0.8:
        return _tensor(random, sizes)
    bits, length = random.getrandbits(80), random.choice([0, 3, 40, 700])
    text = f"{bits}字" * (length // 20)
    plain = [None, True, False, bits, -(bits >> 40), bits / 3, text, random.randbytes(length)]
    plain = random.choice([*plain, np.array([text, "", "x"], object)])
    return lambda salt: plain


def _tensor(random, sizes):
    dtype, (largest,) = random.choice(_DTYPES), random.choices(*sizes)
    count = int(largest * random.random()) // dtype.itemsize
    shape = random.choice([(count,), (count,), (count // 3, 3), (2, count // 14, 7)])
    shape = () if count == 1 else shape
    turned, stride = random.random() < 0.1 and largest < MiB, random.getrandbits(20) | 1

    def tensor(salt):
        array = np.ndarray(shape, dtype, _NOISE, salt * stride % (128 * KiB) * 16)
        return array.T if turned else array

    return tensor


def _map(function, value):
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map(function, item) for item in value)
    return function(value) if isinstance(value, np.ndarray) else value


def writable(value):
    return _map(lambda array: array.copy("K"), value)


def scribble(value):
    """Whoever owns a value may do this, and nobody else may notice."""
    _map(lambda array: array.fill(_SCRIBBLE), value)


def check(got, expected, what):
    try:
        assert_same(got, expected)
    except (AssertionError, ValueError) as error:
        raise AssertionError(f"wrong byte in {what}") from error


def _check_untouched(data, what):
    assert (data == _SCRIBBLE).all(), f"{what} was written to after its call had ended"


class Shelf:
    """Received values. A few stay, some of them for very long, and are checked again."""

    def __init__(self):
        self._places = [(None, None, "nothing")] * _KEPT
        self._abandoned = deque()
        self._random = Random(0)

    def take(self, got, expected, what):
        check(got, expected, what)
        if (pick := self._random.random()) < 0.1:
            place = int(_KEPT ** (self._random.random() ** 3)) - 1
            check(*self._places[place])
            self._places[place] = got, expected, f"{what}, which was kept"
        elif pick < 0.4:
            scribble(got)

    def abandon(self, target, what):
        """The call that was to fill `target` has ended early. Nothing may write to it from now."""
        data = target.reshape(-1).view(np.uint8)
        # Going backwards gets ahead of a writer that is still on its way through.
        for start in reversed(range(0, data.size, 64 * KiB)):
            data[start : start + 64 * KiB] = _SCRIBBLE
        self._abandoned.append((data, what))
        if len(self._abandoned) > _ABANDONED:
            _check_untouched(*self._abandoned.popleft())

    def check(self):
        for entry in list(self._places):
            check(*entry)
        for entry in list(self._abandoned):
            _check_untouched(*entry)

    def spoil(self):
        for got, _, _ in self._places:
            scribble(got)

    def clear(self):
        self.check()
        self.__init__()

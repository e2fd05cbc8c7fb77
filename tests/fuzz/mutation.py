"""Small random changes to a case, which keep its structure."""

import contextlib
import copy
import dataclasses
import math
import pickle
import random
import re
import sys

import numpy as np
from google.protobuf.message import Message as Proto

_EDGES = [0, 1, 2, 3, 4, 6, 7, 8, 12, 16, 19, 20, 24, 31, 32, 40, 44, 58, 59, 62, 63, 64]
_BEYOND = [10**30, -(10**400), 10**5000]  # Any C type, a float, and what Python will print.
_REALS = [0.0, -1.0, 1e-9, 0.5, 1e300, math.inf, -math.inf, math.nan]
_TEXTS = ["", " ", "\0", "\n\x1b[2J", "é", "\U0001f600", "\udc80", "9" * 400, "a" * 300, "..."]
_DTYPES = ["bool", "uint8", "int64", "float32", "complex128", "S2", "U1"]


def serialized(message):
    """Wherever a step has a message, a mutation may have left bytes."""
    return message.SerializeToString() if isinstance(message, Proto) else message


def spell(value, how=repr):
    """Even with integers that are too long for Python to print."""
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        return how(value)
    finally:
        sys.set_int_max_str_digits(limit)


def _weight(value):
    """Flags and empty fields have few ways to change."""
    empty = not (value.ListFields() if isinstance(value, Proto) else value)
    return 1 if empty or isinstance(value, int) else 3 if isinstance(value, bytes) else 6


class Mutator:
    """Types stay as they are, but below a dict, where any value may take any other's place."""

    def __init__(self, seeds):
        self.random = random.Random(0)
        self._steps = [pickle.dumps(step) for case in seeds for step in case]
        self._words = sorted(set(re.findall(r"""["']([\w.:<>|-]{1,30})["']""", spell(seeds))))

    def mutate(self, case):
        """The case itself is changed too."""
        for _ in range(self.random.choice((1, 1, 1, 2, 2, 4))):
            if not case or self._chance(0.1):
                step = pickle.loads(self.random.choice(self._steps))
                case.insert(self.random.randint(0, len(case)), step)
            else:
                case = self._list(case, False)
        return case[:12]

    def _chance(self, probability):
        return self.random.random() < probability

    def _any(self, value, free):
        if free and self._chance(0.1 if isinstance(value, list | dict) else 0.3):
            return self._fresh()
        match value:
            case bool():
                return not value
            case int():
                return self._integer(value)
            case float():
                return self.random.choice(_REALS)
            case str():
                return self._text(value)
            case bytes():
                return self.change_bytes(value)
            case list() | tuple():
                return type(value)(self._list(list(value), free))
            case dict():
                return self._dict(value)
            case np.ndarray() | np.generic():
                return self._array(value)
            case Proto() if self._chance(0.04):
                return self.change_bytes(serialized(value))
            case Proto():
                self._message(value)
            case _ if dataclasses.is_dataclass(value):
                fields = vars(value)
                (name,) = self.random.choices(list(fields), map(_weight, fields.values()))
                fields[name] = self._any(fields[name], False)
            case None:
                return self._fresh()
        return value

    def _fresh(self):
        number, text, array = self._integer(0), self._text(""), self._array(np.zeros(2))
        huge, real = self.random.choice(_BEYOND), self.random.choice(_REALS)
        plain = None, True, number, number, huge, real, text, b"\xff", array, np.int64(0)
        item = self.random.choice(plain)
        return self.random.choice((item, item, item, [item], (item, 1), {text: item}, [], {}))

    def _integer(self, value):
        bit, nudge = 1 << self.random.choice(_EDGES), self.random.randint(-2, 2)
        near = value + (nudge or 1)
        small = self.random.randrange(27)
        return self.random.choice((0, small, near, near, value ^ bit, bit, bit - 1, -bit))

    def _text(self, value):
        piece = self.random.choice(self._words if self._chance(0.6) else _TEXTS)
        if self._chance(0.6):
            return piece
        if self._chance(0.5):
            at = self.random.randint(0, len(value))
            return value[:at] + piece + value[at:]
        data = self.change_bytes(value.encode(errors="replace"))
        return data.decode(errors="surrogateescape")

    def change_bytes(self, data):
        start = self.random.randint(0, len(data))
        width = self.random.choice((1, 1, 1, 2, 4, 8))
        old = data[start : start + width]
        number = self._integer(int.from_bytes(old, "little")) % (1 << 8 * width)
        new = number.to_bytes(width, "little")
        if self._chance(0.05):
            return data[:start]
        middle = self.random.choice(
            (new, new, new, new, self.random.randbytes(width), b"", old * 2)
        )
        return data[:start] + middle + data[start + width :]

    def _list(self, items, free):
        if not items:
            return [self._fresh()] if free else items
        at, to = (self.random.randrange(len(items)) for _ in range(2))
        match self.random.randrange(16):
            case 0:
                del items[at]
            case 1:
                items.insert(to, copy.deepcopy(items[at]))
            case 2:
                items.insert(to, items.pop(at))
            case _:
                items[at] = self._any(items[at], free)
        return items

    def _dict(self, mapping):
        key = self.random.choice(list(mapping) or [""])
        if not mapping or self._chance(0.1):
            value = mapping.pop(key, None) if self._chance(0.5) else self._fresh()
            mapping[self._text("") if self._chance(0.9) else self._integer(0)] = value
        elif self._chance(0.05):
            del mapping[key]
        else:
            mapping[key] = self._any(mapping[key], True)
        return mapping

    def _array(self, array):
        if array.dtype == np.int64 and not array.shape and self._chance(0.8):
            return np.int64(self.random.randint(-1, 4))
        shape = [self.random.randrange(4) for _ in range(self.random.randrange(3))]
        if self._chance(0.1):  # No bytes, but many rows.
            shape = [1 << self.random.choice((24, 40)), 0]
        if self._chance(0.2):
            return np.full(shape, self.random.choice((b"\xff", self._text(""))), object)
        return np.ones(shape, array.dtype if self._chance(0.5) else self.random.choice(_DTYPES))

    def _message(self, message):
        present = [field for field, _ in message.ListFields()]
        if present and self._chance(0.88):
            weights = [6 if field.message_type else 1 for field in present]
            (field,) = self.random.choices(present, weights)
        else:
            field = self.random.choice(message.DESCRIPTOR.fields)
        value = getattr(message, field.name)
        with contextlib.suppress(ValueError, OverflowError):  # The field cannot hold it.
            if self._chance(0.05):
                message.ClearField(field.name)
            elif isinstance(value, Proto):
                value.SetInParent()
                self._message(value)
            elif isinstance(value, int | float | str | bytes):
                setattr(message, field.name, self._any(value, False))
            elif hasattr(value, "keys"):
                self._map(value, field)
            else:
                self._repeated(value, field)

    def _map(self, mapping, field):
        key_field = field.message_type.fields_by_name["key"]
        if key_field.type != key_field.TYPE_STRING:
            mapping[self.random.randrange(6)] = self.random.randrange(6)
            return
        known = mapping and self._chance(0.5)
        key = self.random.choice(sorted(mapping)) if known else self._text("")
        key = key.encode(errors="replace").decode()
        if isinstance(mapping[key], Proto):
            self._message(mapping[key])
        else:
            mapping[key] = self._text(mapping[key])

    def _repeated(self, items, field):
        if not items or self._chance(0.05):
            if field.message_type:
                self._message(items.add())
            else:
                zero = {field.TYPE_STRING: "", field.TYPE_BYTES: b""}.get(field.type, 0)
                items.append(self._any(zero, False))
        elif field.message_type and self._chance(0.8):
            self._message(self.random.choice(items))
        else:
            changed = self._list([copy.copy(item) for item in items], False)
            del items[:]
            items.extend(
                item for item in changed if not field.message_type or type(item) is not bytes
            )

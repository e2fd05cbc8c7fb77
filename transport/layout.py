"""Where each array of a value goes in its frame, and the head that says so."""

from array import array
from operator import itemgetter
from typing import Any

from . import fields
from .limits import SMALL, KiB, check_header
from .outline import Outline
from .view import ALIGNMENT

_INLINE = 60 * KiB  # Inline bytes are copied more often than those in a part, but need no block.
_PACK = 512 * KiB
_size_of = itemgetter(0)


class Layout:
    """`extents` has the size and then the shape of each array. Arrays are named by their order."""

    __slots__ = ("extents", "head", "header_size", "inline", "nbytes", "parts")

    def __init__(self, outline: Outline, extents: list[Any]) -> None:
        self.extents = extents
        self.inline: list[int] = []
        parts: list[list[Any]] = []  # Each is [size, [(offset, array), ...]].
        places: list[int] = []
        total = inline_size = pack = 0
        for index, on_gpu in enumerate(outline.on_gpu):
            size, shape = extents[2 * index], extents[2 * index + 1]
            total += size
            if inline_size + size <= _INLINE and not (size and on_gpu):
                places += 0, inline_size, size, len(shape)
                inline_size += size
                self.inline.append(index)
            elif size < SMALL and pack and not on_gpu and (part := parts[pack - 1])[0] < _PACK:
                offset = part[0] + -part[0] % ALIGNMENT
                places += pack, offset, size, len(shape)
                part[0] = offset + size
                part[1].append((offset, index))
            else:
                parts.append([size, [(0, index)]])
                places += len(parts), 0, size, len(shape)
                if size < SMALL and not on_gpu:
                    pack = len(parts)
            places += shape
        self.parts, self.nbytes = parts, total
        geometry = array("Q", [len(parts), *map(_size_of, parts), *places])
        start = fields.start(fields.GEOMETRY, 8 * len(geometry))
        self.head = b"".join((start, geometry, outline.data))
        self.header_size = len(self.head) + 16 * len(parts)
        check_header(self.header_size)

"""Fields of a Frame that are written first and by hand, and cut off again without parsing.

Their lengths are padded to four bytes, which every protobuf parser accepts.
"""

import struct
from typing import TypeVar

from ..protos import tensorwire_pb2 as pb

BODY, INLINE, TAIL, GEOMETRY = (
    pb.Frame.DESCRIPTOR.fields_by_name[name].number << 3 | 2
    for name in ("body", "inline", "tail", "geometry")
)
_START = struct.Struct("<BI")
_CONTINUED = 0x808080

Data = TypeVar("Data", bytes, memoryview)


def start(tag: int, size: int) -> bytes:
    """What goes before `size` bytes to make them a field."""
    spread = size & 0x7F | size << 1 & 0x7F00 | size << 2 & 0x7F0000 | size << 3 & 0x7F000000
    return _START.pack(tag, spread | _CONTINUED)


def cut(tag: int, data: Data) -> tuple[Data, Data]:
    """The field with this tag, if `data` starts with it in this form, and the rest."""
    if len(data) > _START.size and data[0] == tag:
        bits = _START.unpack_from(data)[1]
        size = bits & 0x7F | bits >> 1 & 0x3F80 | bits >> 2 & 0x1FC000 | bits >> 3 & 0xFE00000
        end = _START.size + size
        if bits & 0x80808080 == _CONTINUED and end <= len(data):
            return data[_START.size : end], data[end:]
    return data[:0], data

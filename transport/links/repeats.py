"""Sending a large tensor only once, however often it stands in a value, as tied weights do.

The receiver copies it to its other places, since writing to one must not change another.
"""

from collections.abc import Sequence

from ...protos import tensorwire_pb2 as pb
from .. import fields
from ..errors import InvalidArgumentError
from ..limits import MiB
from ..message import Message, Part
from ..view import identity

REPEATED_FROM = MiB  # Looking for smaller ones would cost more than it saves.


def without_repeats(message: Message) -> Sequence[Part]:
    """The parts that must cross the link. The message's tail then names the others."""
    if message.head[0] != fields.GEOMETRY:  # It is for a plain gRPC client.
        return message.parts
    firsts: dict[object, int] = {}
    repeats: dict[int, int] = {}
    for index, part in enumerate(message.parts):
        if part.size >= REPEATED_FROM and type(part) is Part and len(part.pieces) == 1:
            first = firsts.setdefault(identity(part.pieces[0][1]), index)
            if first != index:
                repeats[index] = first
    if repeats:
        message.tail += pb.Frame(repeats=repeats).SerializeToString()
    return [part for index, part in enumerate(message.parts) if index not in repeats]


def read_repeats(tail: pb.Frame, sizes: Sequence[int]) -> dict[int, int]:
    """For each part that is not in the body, the index of the one with the same bytes."""
    repeats = dict(tail.repeats)
    for index, first in repeats.items():
        if not first < index < len(sizes) or sizes[first] != sizes[index] or first in repeats:
            raise InvalidArgumentError("a part repeats one that is not in the body before it")
    return repeats

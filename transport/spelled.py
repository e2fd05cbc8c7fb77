"""Frames as a plain gRPC client reads them: with every shape, place and plain value in its node."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..protos import tensorwire_pb2 as pb
from .head import read_head
from .limits import check_header
from .message import Message
from .outline import CONTAINERS, PLAIN
from .plan import Leaf, Plan


def spell_out(message: Message) -> Message:
    """The same message, for a peer that does not read outlines."""
    frame, plan = _spell(message, ())
    message.inline = message.inline[: plan.inline_size]  # Its plain values are in the frame now.
    for part in message.parts:
        frame.parts.add().size = part.size
    message.head = frame.SerializeToString()
    check_header(len(message.head))
    return message


def spelled_frame(message: Message, own_data: bool = False) -> pb.Frame:
    """Without its parts. With `own_data`, each tensor has its bytes in place of a part."""
    data: list[bytes] = []
    if own_data:
        check_header(message.nbytes + len(message.head), "use Invoke, not Call")
        data = [message.inline, *(b"".join(part.chunks()) for part in message.parts)]
    return _spell(message, data)[0]


def _spell(message: Message, data: Sequence[bytes]) -> tuple[pb.Frame, Plan]:
    head = read_head(message.head)
    plan = head.plan
    frame = pb.Frame()
    frame.CopyFrom(head.frame)
    roots = {"inputs": frame.request.inputs, "result": [frame.response.outputs]}
    plain = plan.template.read_plain(message.inline, plan.inline_size)
    _fill(roots[plan.root], iter(plain), iter(plan.leaves), data)
    return frame, plan


def _fill(nodes: Any, plain: Iterator[Any], leaves: Iterator[Leaf], data: Sequence[bytes]) -> None:
    for node in nodes:
        kind = node.WhichOneof("kind")
        if kind in PLAIN:
            setattr(node, kind, next(plain))
        elif kind in CONTAINERS:
            _fill(getattr(node, kind).items, plain, leaves, data)
        elif kind not in (None, "big_integer"):
            leaf, tensor = next(leaves), getattr(node, kind)
            tensor.shape.extend(leaf.shape)
            if not leaf.dtype.itemsize:
                tensor.size = leaf.end - leaf.start
            if data:
                tensor.data = data[leaf.part][leaf.start : leaf.end]
            else:
                tensor.part, tensor.offset = leaf.part, leaf.start

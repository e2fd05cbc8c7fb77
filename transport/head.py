"""The head of a received frame. One that has been seen before is not parsed again."""

from array import array

from google.protobuf.message import DecodeError

from ..protos import tensorwire_pb2 as pb
from . import fields
from .errors import Error, InvalidArgumentError
from .limits import QUICK_COPY, check_tensor_count
from .memo import Memo, cached_property
from .plan import Plan
from .template import Template


class Head:
    """Shared by all the calls that bring the same bytes, so nothing may change it.

    `root` says which value it carries: "inputs", "item", "result", or None for no value.
    """

    def __init__(self, frame: pb.Frame) -> None:
        self.frame = frame
        self._outline: Head | None = None  # If it is compact: what all its geometries share.
        self._template: Template | None = None
        self._geometry: list[int] = []
        self.compact = False
        self.root: str | None = None
        self.error: pb.Error | None = None
        self.last = False
        self.kind = kind = frame.WhichOneof("kind")
        if kind == "request":
            request = frame.request
            self.root, self.method, self.on_host = "inputs", request.method, request.on_host
            self.call_kind = request.kind
        elif kind == "response":
            response = frame.response
            self.last = response.last
            if response.HasField("error"):
                self.error = response.error
            elif response.HasField("outputs"):
                self.root = "result"
        elif kind == "item":
            self.last = frame.item.last
            self.root = "item" if frame.item.HasField("value") else None
        check_tensor_count(len(frame.parts))
        self.sizes = [part.size for part in frame.parts[:]]
        self.nbytes = sum(self.sizes)

    def with_geometry(self, data: bytes) -> "Head":
        """The head of a compact frame, of which this is the outline."""
        numbers = array("Q", data).tolist() if not len(data) % 8 else []
        if not numbers or numbers[0] >= len(numbers):
            raise InvalidArgumentError("the geometry of a frame is cut short")
        check_tensor_count(count := numbers[0])
        head = object.__new__(Head)
        head.__dict__ = self.__dict__.copy()
        head._outline, head.compact = self, True
        head.sizes, head._geometry = numbers[1 : count + 1], numbers[count + 1 :]
        head.nbytes = sum(head.sizes)
        return head

    @cached_property
    def plan(self) -> Plan:
        """Making it checks every shape, and raises if one is wrong."""
        outline = self._outline or self
        if (template := outline._template) is None:
            template = outline._template = Template(self.frame, self.root or "frame", self.compact)
        geometry = self._geometry if self.compact else template.geometry
        return Plan(template, geometry, self.sizes)

    def is_light(self) -> bool:
        """Whether building the value copies little, once its parts are there."""
        try:
            plan = self.plan
        except Error:
            return True
        return not plan.placed and plan.copied <= QUICK_COPY


_HEADS: Memo[bytes, Head] = Memo()
_OUTLINES: Memo[bytes, Head] = Memo()


def read_head(data: bytes) -> Head:
    return _HEADS.get(data) or _HEADS.remember(data, _new_head(data), len(data))


def _new_head(data: bytes) -> Head:
    geometry, rest = fields.cut(fields.GEOMETRY, data)
    if not geometry:
        return Head(parse_frame(data))
    if (outline := _OUTLINES.get(rest)) is None:
        outline = _OUTLINES.remember(rest, Head(parse_frame(rest)), len(rest) + len(geometry) // 4)
    return outline.with_geometry(geometry)


def parse_frame(data: bytes) -> pb.Frame:
    try:
        return pb.Frame.FromString(data)
    except DecodeError:
        raise InvalidArgumentError("the peer sent a frame that does not parse") from None

"""The head of a received frame. One that has been seen before is not parsed again."""

from google.protobuf.message import DecodeError

from ..protos import tensorwire_pb2 as pb
from .errors import Error, InvalidArgumentError
from .limits import QUICK_COPY, check_tensor_count
from .memo import Memo
from .plan import Plan


class Head:
    """Shared by all the calls that bring the same bytes, so nothing may change it.

    `root` says which value it carries: "inputs", "item", "result", or None for no value.
    """

    def __init__(self, frame: pb.Frame) -> None:
        self.frame = frame
        self.root: str | None = None
        self.error: pb.Error | None = None
        self.plan: Plan | None = None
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

    def make_plan(self) -> Plan:
        self.plan = Plan(self.frame, self.root or "frame", self.sizes)
        return self.plan

    def is_light(self) -> bool:
        """Whether building the value copies little, once its parts are there."""
        try:
            plan = self.plan or self.make_plan()
        except Error:
            return True
        return not plan.placed and plan.copied <= QUICK_COPY


_HEADS: Memo[bytes, Head] = Memo()


def read_head(data: bytes) -> Head:
    return _HEADS.get(data) or _HEADS.remember(data, Head(parse_frame(data)), len(data))


def parse_frame(data: bytes) -> pb.Frame:
    try:
        return pb.Frame.FromString(data)
    except DecodeError:
        raise InvalidArgumentError("the peer sent a frame that does not parse") from None

"""What a client needs from a lane: a link for each call."""

import threading
from dataclasses import dataclass, field
from typing import ClassVar

from ...protos import tensorwire_pb2 as pb
from ...transport.deadline import Deadline
from ...transport.errors import UnauthenticatedError, UnavailableError, printable
from ...transport.links.link import Link
from ...transport.links.session import Session
from ...transport.steward import IDLE_PERIOD, STEWARD, Chore
from ..channel import Channel
from ..settings import Settings


@dataclass
class Setup:
    """The outcome of the set-up call. A forked child keeps it, but for the channel."""

    settings: Settings
    offer: pb.ConnectResponse
    channel: Channel
    foreign: bool = False  # The server speaks only the Open Inference Protocol.
    seconds: float = 0.0  # How long the call took.
    reasons: dict[str, str] = field(default_factory=dict)  # Why each faster lane is not used.

    def offered(self, lane: str) -> pb.LaneOffer:
        for offer in self.offer.lanes:
            if offer.lane == lane and offer.refusal:
                raise UnavailableError(printable(offer.refusal))
            if offer.lane == lane:
                return offer
        raise UnavailableError("the server does not offer it")


class Lane(Chore):
    """Making one proves that the lane works, or raises an Error that says why not.

    It keeps the links that can serve another call, and closes those that go unused.
    """

    name: ClassVar[str]
    session: Session | None = None  # Its shared memory, if it has any.

    def __init__(self, setup: Setup, deadline: Deadline) -> None:
        STEWARD.start()
        self.setup = setup
        self.max_memory = setup.offer.max_memory
        self.retired = False
        self.busy: set[Link] = set()
        self._idle: list[Link] = []
        self._lock = threading.Lock()
        self._ended = False
        self._least_idle = 0  # In this period. That many were not needed.
        self._period_end = 0.0

    def _open(self, deadline: Deadline) -> Link:
        raise NotImplementedError

    def _end(self) -> None:
        """Release what all links shared. The last of them is closed."""

    def why_no_cuda_ipc(self, deadline: Deadline) -> str:
        """Empty if GPU tensors go from device to device."""
        return f"it needs the shm lane, and this is {self.name}"

    def take(self, deadline: Deadline) -> Link:
        link = self.take_idle()
        if link is None:
            try:
                link = self._open(deadline)
            except UnauthenticatedError as error:  # Another server has its address by now.
                raise UnavailableError(str(error)) from None
            self.busy.add(link)
        return link

    def take_idle(self) -> Link | None:
        try:
            link = self._idle.pop()
        except IndexError:
            return None
        if len(self._idle) < self._least_idle:
            self._least_idle = len(self._idle)
        self.busy.add(link)
        return link

    def give(self, link: Link, reusable: bool) -> None:
        if reusable:
            self._idle.append(link)
            if len(self._idle) > 1:
                self.enlist()
        else:
            link.close()
        self.busy.discard(link)
        if self.retired:
            self.retire()

    def tend(self, now: float) -> bool:
        if now >= self._period_end:
            self._close_idle(min(self._least_idle, len(self._idle) - 1))
            self._period_end, self._least_idle = now + IDLE_PERIOD, len(self._idle)
        return len(self._idle) > 1

    def _close_idle(self, count: int) -> None:
        for _ in range(count):
            try:
                link = self._idle.pop(0)
            except IndexError:
                return
            link.close()

    def retire(self) -> None:
        """Take no more calls. Those in flight run to their end."""
        self.retired = True
        self._close_idle(len(self._idle))
        with self._lock:
            if self.busy or self._ended:
                return
            self._ended = True
        self._end()
        self.setup.channel.close()

    def close(self) -> None:
        for link in list(self.busy):
            link.abort()
        self.retire()

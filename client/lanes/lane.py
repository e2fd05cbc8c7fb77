"""What a client needs from a lane: a link for each call."""

import threading
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from ...protos import tensorwire_pb2 as pb
from ...transport.deadline import Deadline
from ...transport.errors import UnauthenticatedError, UnavailableError, printable
from ...transport.links.link import Link
from ...transport.links.session import Session
from ...transport.steward import IDLE_PERIOD, STEWARD, Chore
from ...transport.workers import clean_up, shielded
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

    def workers(self) -> pb.LaneOffer:
        """The ports of the processes that share the server's address, and this one's own."""
        return next((offer for offer in self.offer.lanes if offer.workers), pb.LaneOffer())


class User(Protocol):
    def cancel(self) -> None: ...


class Lane(Chore):
    """Making one proves that the lane works, or raises an Error that says why not.

    It keeps the links that can serve another call, and closes those that go unused. A call adds
    itself to `busy` before it takes a link, and `give` or `abandon` removes it.
    """

    name: ClassVar[str]
    session: Session | None = None  # Its shared memory, if it has any.
    spoiled = False  # It was retired because a call was interrupted, and not for any fault.

    def __init__(self, setup: Setup, deadline: Deadline) -> None:
        STEWARD.start()
        self.setup = setup
        self.max_memory = setup.offer.max_memory
        self.retired = False
        self.busy: set[User] = set()
        self._links: set[Link] = set()  # All that are open, since an interrupt can mislay one.
        self._idle: list[Link] = []
        self._lock = threading.Lock()  # The main thread never takes it.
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
        return self.take_idle() or shielded(self._add, deadline)

    def _add(self, deadline: Deadline) -> Link:
        try:
            link = self._keep(self._open(deadline))
        except UnauthenticatedError as error:  # Another server has its address by now.
            raise UnavailableError(str(error)) from None
        if self._ended:
            link.close()
            raise UnavailableError("the connection has ended")
        return link

    def _keep(self, link: Link) -> Link:
        self._links.add(link)
        return link

    def take_idle(self) -> Link | None:
        try:
            link = self._idle.pop()
        except IndexError:
            return None
        if len(self._idle) < self._least_idle:
            self._least_idle = len(self._idle)
        return link

    def give(self, user: User, link: Link | None, reusable: bool) -> None:
        if link is not None and reusable:
            self._idle.append(link)
            if len(self._idle) > 1:
                self.enlist()
        elif link is not None:
            self._close_link(link)
        self.busy.discard(user)
        if self.retired:
            self.retire()

    def abandon(self, user: User, link: Link | None, returning: Link | None) -> None:
        """An interrupt may have lost a link or shared blocks. They return when the lane ends.

        A link that was `returning` may belong to another call by now, and is left until then.
        """
        self.spoiled = self.retired = True
        if link is not None:
            link.drop()
        self.busy.discard(user)
        self.retire()

    def _close_link(self, link: Link) -> None:
        link.close()
        self._links.discard(link)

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
            self._close_link(link)

    def retire(self) -> None:
        """Take no more calls. Those in flight run to their end."""
        self.retired = True
        clean_up(self._wind_down)

    def _wind_down(self) -> None:
        self._close_idle(len(self._idle))
        with self._lock:
            if self.busy or self._ended:
                return
            self._ended = True
        while self._links:
            self._links.pop().drop()
        self._end()
        self.setup.channel.close()

    def close(self) -> None:
        for user in list(self.busy):
            user.cancel()
        self.retire()

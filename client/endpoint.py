"""The connection to one server: set-up, the choice of lane, and starting over."""

import dataclasses
import threading

from google.protobuf.message import DecodeError

from ..protos import tensorwire_pb2 as pb
from ..transport import forks
from ..transport.deadline import Deadline
from ..transport.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    UnavailableError,
    UnsupportedError,
)
from ..transport.links.grpc import SERVICE
from ..transport.version import PROTOCOL
from .lanes import LANES
from .lanes.lane import Lane, Setup
from .relay import open_channel
from .settings import Settings

_SETUP_SECONDS = 10.0


class Endpoint:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.closed = False
        self.reasons: dict[str, str] = {}  # Why each lane before the chosen one is not used.
        self._lane: Lane | None = None
        self._retiring: list[Lane] = []
        self._inherited: Setup | None = None
        self._lock = threading.Lock()
        forks.in_child(self, Endpoint._after_fork)

    def _after_fork(self) -> None:
        if self._lane is not None:
            self._inherited = self._lane.setup
        self._lane, self._retiring, self._lock = None, [], threading.Lock()

    def lane(self, deadline: Deadline) -> Lane:
        """The lane in use, after connecting if there is none."""
        lane = self._lane
        if lane is not None and not lane.retired:
            return lane
        while not self._lock.acquire(timeout=deadline.check()):
            pass
        try:
            if self.closed:
                raise CancelledError("the client is closed")
            if self._lane is None or self._lane.retired:
                self._retiring = [old for old in (*self._retiring, self._lane) if old and old.busy]
                self._lane = self._resume(deadline) or self._connect(deadline)
            if self.closed:  # Just now, by another thread.
                self._lane.close()
            return self._lane
        finally:
            self._lock.release()

    def _resume(self, deadline: Deadline) -> Lane | None:
        """In a forked child, open the parent's lane again without another set-up."""
        inherited, self._inherited = self._inherited, None
        name = next((name for name in LANES if name not in self.reasons), None)
        if inherited is None or name is None:
            return None
        setup = dataclasses.replace(inherited, channel=open_channel(str(self.settings.address)))
        try:
            return LANES[name if self.settings.lane == "auto" else self.settings.lane](
                setup, deadline
            )
        except (Error, OSError):
            return None

    def _connect(self, deadline: Deadline) -> Lane:
        channel = open_channel(str(self.settings.address))
        try:
            setup = Setup(self.settings, pb.ConnectResponse(), channel)
            self._set_up(setup, deadline)
            return self._choose(setup, deadline)
        except BaseException:
            channel.close()
            raise

    def _set_up(self, setup: Setup, deadline: Deadline) -> None:
        address = self.settings.address
        request = pb.ConnectRequest(protocol=PROTOCOL).SerializeToString()
        timeout = deadline.within(_SETUP_SECONDS).remaining()
        try:
            rpc = setup.channel.open(f"/{SERVICE}/Connect", request, timeout)
            setup.offer.ParseFromString(rpc.recv() or b"")
            rpc.recv()
        except DecodeError:
            raise UnsupportedError(f"{address} does not speak tensorwire's protocol") from None
        except DeadlineExceededError:
            deadline.check()
            raise UnavailableError(f"{address} gave no answer in {_SETUP_SECONDS:.0f} s") from None
        except Error as error:
            raise type(error)(f"cannot connect to {address}: {error}") from None
        if setup.offer.protocol != PROTOCOL:
            raise UnsupportedError(
                f"{address} speaks protocol {setup.offer.protocol}, and this client {PROTOCOL}"
            )

    def _choose(self, setup: Setup, deadline: Deadline) -> Lane:
        wanted = self.settings.lane
        reasons = {}
        for name in LANES if wanted == "auto" else [wanted]:
            try:
                lane = LANES[name](setup, deadline)
            except (Error, OSError) as error:
                deadline.check()
                reasons[name] = str(error)
            else:
                self.reasons = reasons
                return lane
        raise UnavailableError(f"cannot use the {name} lane: {reasons[name]}")

    def close(self) -> None:
        self.closed = True
        for lane in (*self._retiring, self._lane):
            if lane is not None:
                lane.close()

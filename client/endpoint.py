"""The connection to one server: set-up, the choice of lane, and starting over."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable
from time import monotonic

from google.protobuf.message import DecodeError

from ..protos import tensorwire_pb2 as pb
from ..transport import forks, places
from ..transport.deadline import NEVER, Deadline
from ..transport.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)
from ..transport.links.grpc import SERVICE
from ..transport.version import PROTOCOL
from ..transport.workers import WORKERS, shielded
from .channel import Channel, ask, open_channel
from .lanes import LANES
from .lanes.lane import Lane, Setup
from .settings import Settings

_SETUP_SECONDS = 10.0


class Endpoint:
    attempts = 3
    has_spares = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.closed = False
        self._lane: Lane | None = None
        self._retiring: list[Lane] = []
        self._inherited: Lane | None = None
        self._lock = threading.Lock()
        forks.in_child(self, Endpoint._after_fork)

    def _after_fork(self) -> None:
        if self._lane is not None:
            self._inherited = self._lane
        self._lane, self._retiring, self._lock = None, [], threading.Lock()

    def ready_lane(self) -> Lane | None:
        lane = self._lane
        return None if lane is None or lane.retired else lane

    def last_lane(self, deadline: Deadline) -> Lane:
        """For questions about the connection, which need not revive it."""
        return self._lane or self.lane(deadline)

    def lane(self, deadline: Deadline) -> Lane:
        """The lane in use, after connecting if there is none."""
        lane = self._lane
        if lane is not None and not lane.retired:
            return lane
        return shielded(self._renew, deadline)

    def _renew(self, deadline: Deadline) -> Lane:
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
        if inherited is None:
            return None
        channel = open_channel(self.settings, inherited.setup.foreign)
        setup = dataclasses.replace(inherited.setup, channel=channel)
        try:
            return type(inherited)(setup, deadline)
        except (Error, OSError):
            return None

    def _connect(self, deadline: Deadline) -> Lane:
        setup = Setup(self.settings, pb.ConnectResponse(), open_channel(self.settings))
        try:
            self._set_up(setup, deadline)
            return self._choose(setup, deadline)
        except BaseException:
            setup.channel.close()
            raise

    def _set_up(self, setup: Setup, deadline: Deadline) -> None:
        address = self.settings.address
        start = monotonic()
        try:
            try:
                setup.offer.ParseFromString(_connect(setup.channel, deadline))
            except UnsupportedError:
                if not _set_up_foreign(setup, deadline):
                    raise
            setup.seconds = monotonic() - start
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
        lanes = LANES
        if setup.foreign:
            from .lanes.inference import InferenceLane

            lanes = LANES | {InferenceLane.name: InferenceLane}
        fallbacks = []
        for name in LANES if wanted == "auto" else [wanted]:
            try:
                lane = lanes[name](setup, deadline)
            except (Error, OSError) as error:
                deadline.check()
                setup.reasons[name] = str(error)
                fallbacks.append(pb.Fallback(lane=name, reason=_category(setup, name, error)))
            else:
                if fallbacks and setup.offer.counts_fallbacks:
                    with contextlib.suppress(Error):  # Without a thread, they go uncounted.
                        WORKERS.submit(_connect, setup.channel, NEVER, fallbacks)
                return lane
        raise UnavailableError(f"cannot use the {name} lane: {setup.reasons[name]}")

    def close(self) -> None:
        self.closed = True
        for lane in (*self._retiring, self._lane):
            if lane is not None:
                lane.close()


def _connect(channel: Channel, deadline: Deadline, fallbacks: Iterable[pb.Fallback] = ()) -> bytes:
    request = pb.ConnectRequest(protocol=PROTOCOL, fallbacks=fallbacks).SerializeToString()
    return ask(channel, f"/{SERVICE}/Connect", request, deadline.within(_SETUP_SECONDS))


def _set_up_foreign(setup: Setup, deadline: Deadline) -> bool:
    """Make the offer for a server of the Open Inference Protocol. False if it is none."""
    from ..transport.inference_wire import MAX_MESSAGE, OUR_NAME  # Few clients need these.
    from .inference_models import identify
    from .lanes.inference import InferenceLane

    setup.channel.close()
    setup.channel, setup.foreign = open_channel(setup.settings, foreign=True), True
    try:
        name = identify(setup.channel, deadline.within(_SETUP_SECONDS)).name
    except UnsupportedError:
        raise UnsupportedError(
            "it speaks neither tensorwire's protocol nor the Open Inference Protocol"
        ) from None
    setup.offer.protocol, setup.offer.max_memory = PROTOCOL, MAX_MESSAGE
    refusal = f"the server is {places.quote(name)}, which speaks only the Open Inference Protocol"
    for lane in LANES.keys() - {InferenceLane.name}:
        setup.offer.lanes.add(lane=lane, refusal=refusal)
    return name != OUR_NAME  # One of ours has refused this client's version, and said why.


def _category(setup: Setup, lane: str, error: Exception) -> pb.FallbackReason:
    if not any(offer.lane == lane and not offer.refusal for offer in setup.offer.lanes):
        return pb.FALLBACK_REASON_NOT_OFFERED
    wrong = isinstance(error, UnauthenticatedError)
    return pb.FALLBACK_REASON_WRONG_PEER if wrong else pb.FALLBACK_REASON_UNREACHABLE

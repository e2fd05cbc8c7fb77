"""Bytes on their way over a link, for whose sake part of a budget is held meanwhile.

Room is reserved when a header announces a body. So a peer that stopped there would shut all
others out with a few bytes, if nobody could take that room back.
"""

from collections.abc import Callable

from .. import forks
from ..deadline import Deadline
from ..errors import ResourceExhaustedError, UnavailableError
from ..limits import SILENCE, KiB, format_size
from ..steward import Chore

# A peer that stops in the middle of a frame for this many seconds is given up.
STALL = 60.0
# While another message needs its room, a transfer has this many seconds to move so many bytes.
GRACE, _STEP = float(SILENCE), 256 * KiB
_RELEASE = 2.0  # How long one that has been evicted may take to give its room back.


def stalled() -> str:
    return f"the peer sent nothing for {STALL:.0f} s in mid-frame"


class Transfer:
    """`position` changes by the bytes that move. A `patient` one may rest while there is room."""

    _fault = ""  # Why it was cut off.
    _heeds_eviction = False
    evicted_at = 0.0
    seen: tuple[int, float] | None = None  # A position, and since when it has lasted.
    _last_step: tuple[int, float] | None = None  # Where and when it last finished _STEP bytes.

    def __init__(
        self,
        budget: object,
        size: int,
        position: Callable[[], int],
        abort: Callable[[], object],
        patient: bool = False,
    ) -> None:
        self.budget, self.size, self.position, self.abort = budget, size, position, abort
        self.patient = patient
        TRANSFERS.open.add(self)
        if not (patient or TRANSFERS.enlisted):
            TRANSFERS.enlist()

    def until_evicted(self, deadline: Deadline) -> Deadline:
        """A reader that waits with this stops by itself, and can still tell its peer why."""
        self._heeds_eviction = True
        cancelled = deadline.is_cancelled
        return Deadline(deadline.at, lambda: bool(self.evicted_at or (cancelled and cancelled())))

    def lags(self, now: float) -> bool:
        position = self.position()
        if self._last_step is None or abs(position - self._last_step[0]) >= _STEP:
            self._last_step = position, now
        return now - self._last_step[1] > GRACE

    def evict(self, now: float) -> None:
        """Ask for its room. Asking again after a while takes it by force."""
        self.evicted_at = self.evicted_at or now
        if not self._heeds_eviction or now > self.evicted_at + _RELEASE:
            self.cut("its room was needed")

    def cut(self, fault: str) -> None:
        with forks.LOCK:  # Once it has ended, its link may belong to another call.
            if self in TRANSFERS.open:
                self._fault = fault
                self.end()  # Its reader cannot, if an interrupt has ended that.
                self.abort()

    def raise_if_stopped(self) -> None:
        """For its reader, who has failed: name the cause, if it was evicted or cut off."""
        if self.evicted_at:
            raise ResourceExhaustedError(
                f"the transfer moved less than {format_size(_STEP)} in {GRACE:g} s, and another "
                "message needed its room in the receiver's max_memory"
            ) from None
        if self._fault:
            raise UnavailableError(self._fault) from None

    def end(self) -> None:
        with forks.LOCK:
            TRANSFERS.open.discard(self)


class Transfers(Chore):
    def __init__(self) -> None:
        self.open: set[Transfer] = set()
        self.enlisted = False

    def tend(self, now: float) -> bool:
        watched = [transfer for transfer in list(self.open) if not transfer.patient]
        for transfer in watched:
            position = transfer.position()
            if transfer.seen is None or transfer.seen[0] != position:
                transfer.seen = position, now
            elif now > transfer.seen[1] + STALL:
                transfer.cut(stalled())
        return bool(watched)

    def make_room(self, budget: object, missing: int, now: float) -> bool:
        """Whether transfers hold the `missing` bytes. If so, evict as many laggards as it takes."""
        holders = [transfer for transfer in list(self.open) if transfer.budget is budget]
        lagging = [transfer for transfer in holders if transfer.evicted_at or transfer.lags(now)]
        if sum(transfer.size for transfer in holders) < missing:
            return False
        for transfer in sorted(lagging, key=lambda each: (not each.evicted_at, -each.size)):
            if missing > 0:
                transfer.evict(now)
                missing -= transfer.size
        return True


TRANSFERS = forks.in_child(Transfers(), Transfers.__init__)

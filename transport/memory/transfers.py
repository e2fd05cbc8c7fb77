"""Bytes on their way over a link, for whose sake part of a budget is held meanwhile.

Room is reserved when a header announces a body. So a peer that stopped there would shut all
others out with a few bytes, if nobody could take that room back.
"""

import time
from collections.abc import Callable

from .. import forks
from ..deadline import Deadline
from ..limits import MiB
from ..steward import Chore

# A peer that stops in the middle of a frame for this many seconds is given up.
STALL = 60.0
# While another message needs its room, a transfer has this many seconds to move so many bytes.
GRACE, _STEP = 1.0, MiB
_RELEASE = 2.0  # How long one that has been cut off may take to give its room back.


def stalled() -> str:
    return f"the peer sent nothing for {STALL:.0f} s in mid-frame"


class Transfer:
    """`position` changes by the bytes that move. A `patient` one may rest while there is room."""

    __slots__ = ("abort", "budget", "fault", "patient", "position", "seen", "size")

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
        self.fault = ""  # Why it was cut off.
        self.seen: tuple[int, float] | None = None  # A position, and since when it has lasted.
        TRANSFERS.open.add(self)
        if not (patient or TRANSFERS.enlisted):
            TRANSFERS.enlist()

    def cut(self, fault: str) -> None:
        with forks.LOCK:  # Once it has ended, its link may belong to another call.
            if self in TRANSFERS.open and not self.fault:
                self.fault = fault
                self.abort()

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
                transfer.end()  # Its reader cannot, if an interrupt has ended that.
        return bool(watched)

    def make_room(self, budget: object, lacking: Callable[[], int], deadline: Deadline) -> bool:
        """Ask `lacking` until it says 0, cutting off transfers that lag if their room would do.

        False as soon as enough of them have shown that they are moving.
        """
        lagging = {each: each.position() for each in list(self.open) if each.budget is budget}
        verdict = time.monotonic() + GRACE
        while missing := lacking():
            lagging = {
                transfer: start
                for transfer, start in lagging.items()
                if transfer.fault
                or (transfer in self.open and abs(transfer.position() - start) < _STEP)
            }
            now = time.monotonic()
            if sum(transfer.size for transfer in lagging) < missing or now > verdict + _RELEASE:
                return False
            if now > verdict:
                for transfer in sorted(lagging, key=lambda each: (not each.fault, -each.size)):
                    if missing > 0:
                        transfer.cut("the peer stalled in mid-frame, and its room was needed")
                        missing -= transfer.size
            time.sleep(min(0.002, deadline.check()))
        return True


TRANSFERS = forks.in_child(Transfers(), Transfers.__init__)

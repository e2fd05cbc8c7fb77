"""The limit on the calls that one client has in the background."""

from collections import OrderedDict

from ..transport import forks
from ..transport.interrupts import guarded
from ..transport.tasks import Task
from .call import Call

# Each call in flight has a socket, and a thread at the server. One more waits for its turn.
MAX_IN_FLIGHT = 256


class Admission:
    """Unlike a semaphore, it knows who is in. So a call that leaves twice does no harm."""

    def __init__(self) -> None:
        self._admitted: set[Call] = set()
        self._waiting: OrderedDict[Call, Task[None]] = OrderedDict()

    def enter(self, call: Call) -> Task[None] | None:
        """None if the call may start now, or else what to wait for. It leaves when it ends."""
        call.on_end = self._leave
        if len(self._admitted) < MAX_IN_FLIGHT and not self._waiting:
            self._admitted.add(call)
            return None
        self._waiting[call] = turn = Task[None]()
        guarded(self._admit)
        return turn

    def _leave(self, call: Call) -> None:
        self._admitted.discard(call)
        if self._waiting:
            guarded(self._admit, call)
        self._admitted.discard(call)  # Another thread may have admitted it meanwhile.

    def _admit(self, leaving: Call | None = None) -> None:
        with forks.LOCK:
            if leaving is not None:
                self._waiting.pop(leaving, None)
                self._admitted.discard(leaving)
            while self._waiting and len(self._admitted) < MAX_IN_FLIGHT:
                call = next(iter(self._waiting))
                self._admitted.add(call)
                self._waiting[call].set_result(None)
                del self._waiting[call]

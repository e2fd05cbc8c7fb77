"""The puts and deletes that are under way in a store, and those that must never commit."""

from collections import OrderedDict

from ..transport import forks
from ..transport.builtin import MAX_ABANDONED, WRITE_ID_SIZE, parse_version
from ..transport.deadline import NEVER, Deadline
from ..transport.errors import CancelledError, InvalidArgumentError

_MAX_KEY = 1024
_REMEMBERED = 16_384  # The ids of this many abandoned writes are kept, in case they arrive late.


class Write:
    """One put or delete. `ids` is its own id, followed by those that its client has abandoned."""

    def __init__(
        self, key: str, version: int | None = None, deadline: Deadline = NEVER, ids: bytes = b""
    ) -> None:
        if not isinstance(key, str) or not 0 < len(key) <= _MAX_KEY:
            raise InvalidArgumentError(f"a key must be text of 1 to {_MAX_KEY} characters")
        size = WRITE_ID_SIZE
        if not isinstance(ids, bytes) or len(ids) % size or len(ids) > size * (1 + MAX_ABANDONED):
            raise InvalidArgumentError("the ids of a write are malformed")
        self.key, self.version = key, parse_version(version)
        self.id = ids[:size]
        self.earlier = [ids[start : start + size] for start in range(size, len(ids), size)]
        self.reserved = 0  # The bytes of the store's room that it holds.
        self.abandoned = False
        self._deadline = deadline

    def reserve(self, count: int) -> None:
        self.reserved += count

    def is_over(self) -> bool:
        return self.abandoned or self._deadline.is_over()

    def check(self) -> None:
        """Raise if its caller has given it up. To commit, call this under the same lock."""
        if self.abandoned:
            raise CancelledError("the caller has given this write up")
        self._deadline.check()


class Writes:
    def __init__(self) -> None:
        self.open: set[Write] = set()
        self._abandoned: OrderedDict[bytes, None] = OrderedDict()
        forks.in_child(self, lambda writes: writes.open.clear())

    def begin(self, write: Write) -> None:
        """From now on, no write that this one names as abandoned can commit."""
        with forks.LOCK:
            if write.earlier:
                self._abandoned.update(dict.fromkeys(write.earlier))
                for other in list(self.open):
                    other.abandoned |= other.id in self._abandoned
                while len(self._abandoned) > _REMEMBERED:
                    self._abandoned.popitem(last=False)
            write.abandoned = write.id in self._abandoned
            self.open.add(write)

    def end(self, write: Write) -> None:
        """Give back its room. This is one step, so it needs no lock."""
        self.open.discard(write)

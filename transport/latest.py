"""A cell that holds only the newest of a series of values."""

from typing import Generic, TypeVar

from .tasks import Waiters

T = TypeVar("T")

NOTHING_SEEN = 0  # The cursor of a reader that has had no value yet.


class Latest(Generic[T]):
    """A new value replaces the one before it, whether or not anybody has read that.

    Each value has a stamp of its own. A reader keeps the stamp of the last value that it got, as
    its cursor. Reading changes nothing here, so there may be any number of readers, and one that
    is interrupted loses nothing. Only one thread at a time may write.
    """

    __slots__ = ("_entry", "_waiters")

    def __init__(self) -> None:
        self._entry: tuple[int, T] | None = None
        self._waiters = Waiters()

    def set(self, stamp: int, value: T) -> None:
        self._entry = stamp, value
        self._waiters.notify_all()

    def clear(self) -> None:
        self._entry = None

    def peek(self, cursor: int) -> tuple[int, T] | None:
        """The stamp and the value, unless the cell is empty or the reader has had them."""
        entry = self._entry
        return None if entry is None or entry[0] == cursor else entry

    def wait(self, cursor: int, timeout: float | None) -> tuple[int, T] | None:
        """`peek`, after waiting for up to `timeout` seconds if there is nothing new."""
        self._waiters.wait(lambda: self.peek(cursor), timeout)
        return self.peek(cursor)

"""The versions that a store keeps of each key, their numbers, and who waits for the next one."""

from collections.abc import Callable
from functools import partial
from time import monotonic, time_ns

from ..transport import forks, places
from ..transport.builtin import Change
from ..transport.errors import InvalidArgumentError, NotFoundError
from ..transport.interrupts import guarded, insist
from ..transport.latest import Latest
from ..transport.watch import Found
from .version import Version

_WATCH_NAP = 1.0  # How long it may go unnoticed that a watcher has left.

Versions = tuple[Version, ...]  # The oldest first.


class Catalog:
    """It changes only under forks.LOCK. A key changes in one step, so readers take no lock.

    The total cost and the watchers' cells follow that step. If an interrupt comes between them,
    the cost is counted afresh, and `repair` tells the watchers.
    """

    def __init__(self) -> None:
        self._keys: dict[str, Versions] = {}
        self._cost: int | None = 0  # It is None while a key changes.
        self._last_stamp = 0
        # For each key that somebody waits for: its cell, and a token for each of those waits.
        self._watched: dict[str, tuple[Latest[Change], set[object]]] = {}

    @property
    def cost(self) -> int:
        """What all the versions count for against the store's limit."""
        cost = self._cost
        return sum(map(_cost_of, self.snapshot().values())) if cost is None else cost

    def snapshot(self) -> dict[str, Versions]:
        return self._keys.copy()

    def replaced(self, key: str, keep: int) -> int:
        """The cost of the version that the next one of this key will push out."""
        versions = self._keys.get(key, ())
        return versions[0].cost if len(versions) >= keep else 0

    def find(self, key: str, number: int | None) -> Version:
        if not isinstance(key, str) or not isinstance(number, int | None):
            raise InvalidArgumentError("a key is text, and a version is an int")
        if not (versions := self._keys.get(key)):
            raise NotFoundError(f"the store has no key {places.quote(key)}")
        for candidate in reversed(versions):
            if number in (None, candidate.number):
                return candidate
        kept = [candidate.number for candidate in versions]
        raise NotFoundError(
            f"{places.quote(key)} has no version {places.quote(number)}: it keeps {kept}"
        )

    def _next_stamp(self) -> int:
        """Stamps are microseconds of the clock, so that they go on rising after a restart."""
        return max(time_ns() // 1000, self._last_stamp + 1)

    def check_number(self, key: str, number: int | None) -> int:
        """The stamp for a new version, if its number would rise. None stands for that stamp."""
        stamp, versions = self._next_stamp(), self._keys.get(key)
        if not versions or versions[-1].number < (stamp if number is None else number):
            return stamp
        newest = f"{places.quote(key)} is at version {versions[-1].number}"
        if number is None:
            raise InvalidArgumentError(
                f"{newest}, which is beyond the numbers that the store picks: "
                "give a higher version, or delete the key first"
            )
        raise InvalidArgumentError(
            f"{newest}, so version {number} would not rise: "
            "give a higher one, or delete the key first"
        )

    def add(self, key: str, version: Version, number: int | None, keep: int) -> Versions:
        """Make a version the newest. Returns what the key had before."""
        self._last_stamp = version.stamp = self.check_number(key, number)
        version.number = version.stamp if number is None else number
        return self._replace(key, (*self._keys.get(key, ()), version)[-keep:])

    def remove(self, key: str) -> Versions:
        """Forget a key. Returns what it had."""
        self.find(key, None)
        return self._replace(key, ())

    def _replace(self, key: str, versions: Versions) -> Versions:
        before, cost = self._keys.get(key, ()), self.cost
        self._cost = None
        if versions:
            self._keys[key] = versions
        else:
            del self._keys[key]
        self._cost = cost + _cost_of(versions) - _cost_of(before)
        self._publish(key)
        return before

    def repair(self, key: str) -> None:
        """Call this after a write that raised, since it may have changed the key first."""
        with forks.LOCK:
            self._publish(key)

    def _publish(self, key: str) -> None:
        if key not in self._watched:
            return
        cell, _ = self._watched[key]
        if versions := self._keys.get(key):
            newest = versions[-1]
            cell.set(newest.stamp, Change(key, newest.number, newest.nbytes))
        else:
            cell.clear()

    def next_change(self, key: str, cursor: int, until: float, check: Callable[[], None]) -> Found:
        """The key's newest version, once its stamp is not `cursor`. None at the time `until`.

        `check` is called now and then, to raise if the watcher has gone.
        """
        if not isinstance(key, str):
            raise InvalidArgumentError("a key is text")
        return guarded(self._wait, key, cursor, until, check)

    def _wait(self, key: str, cursor: int, until: float, check: Callable[[], None]) -> Found:
        token = object()
        try:
            cell = self._join(key, token)
            while True:
                check()
                found = cell.wait(cursor, min(_WATCH_NAP, until - monotonic()))
                if found is not None or monotonic() >= until:
                    self._leave(key, token)
                    return found
        except BaseException:
            insist(partial(self._leave, key, token))
            raise

    def _join(self, key: str, token: object) -> Latest[Change]:
        with forks.LOCK:
            cell, tokens = self._watched.setdefault(key, (Latest(), set()))
            if not tokens:
                self._publish(key)
            tokens.add(token)
            return cell

    def _leave(self, key: str, token: object) -> None:
        with forks.LOCK:
            if key in self._watched:
                _, tokens = self._watched[key]
                tokens.discard(token)
                if not tokens:
                    del self._watched[key]


def _cost_of(versions: Versions) -> int:
    return sum(version.cost for version in versions)

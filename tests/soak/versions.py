"""What all the clients have seen of version numbers, across the restarts of the servers."""

import itertools
from pathlib import Path

import numpy as np

from .certificates import SECURITIES
from .ledger import SERVERS

KEYS = [f"key {index}" for index in range(4)]
WATCHED = KEYS[:2]  # These are never deleted.

_PLACES = list(itertools.product(SECURITIES, SERVERS, KEYS))


class Versions:
    """A place is a key in one store: a tuple of the security, the server and the key."""

    def __init__(self, folder, ledger):
        self._sightings = Path(folder, "sightings")
        # If two writers race, the older version may stay. That only makes a check less strict.
        self._acknowledged = ledger.column("acknowledged", "Q")

    def acknowledged(self, place):
        """The version that a recent put has returned, or 0."""
        return self._acknowledged[_PLACES.index(place)]

    def acknowledge(self, place, version):
        self._acknowledged[_PLACES.index(place)] = max(version, self.acknowledged(place))

    def note(self, place, version, label):
        """That version was put with, or read as, the value that has this label of two ints."""
        with self._sightings.open("ab", buffering=0) as file:
            file.write(np.array([_PLACES.index(place), version, *label], np.int64))

    def conflicts(self):
        """A description of each version that has named two values."""
        self._sightings.touch()
        rows = np.unique(np.fromfile(self._sightings, np.int64).reshape(-1, 4), axis=0)
        versions, counts = np.unique(rows[:, :2], axis=0, return_counts=True)
        return [f"version {number} of {_PLACES[at]}" for at, number in versions[counts > 1]]

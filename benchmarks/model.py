"""A stand-in for the model that a handler runs, whose own time is left out of a call's."""

import mmap
import struct
from functools import cached_property
from pathlib import Path
from time import perf_counter

import numpy as np

_WEIGHTS = 32 << 20  # Reading them pushes the transport's code and data out of the caches.
_SECONDS = struct.Struct("d")


class Model:
    """The handler's process leaves the time of its last run in a file, for the caller's."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "seconds"
        self._file.write_bytes(bytes(_SECONDS.size))

    @cached_property
    def _shared(self) -> mmap.mmap:
        with self._file.open("r+b") as file:
            return mmap.mmap(file.fileno(), _SECONDS.size)

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.ones(_WEIGHTS // 8, np.int64)

    def run(self) -> None:
        start = perf_counter()
        self._weights.sum()
        _SECONDS.pack_into(self._shared, 0, perf_counter() - start)

    def seconds(self) -> float:
        return _SECONDS.unpack_from(self._shared)[0]

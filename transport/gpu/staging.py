"""GPU tensors that cross a link as bytes. They pass through pinned memory, a chunk at a time.

One chunk is copied on a GPU thread while the link moves another.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ..limits import MiB
from ..message import Part
from ..view import View, address, raw_bytes, split
from .copies import Piece, streams
from .pool import PINNED, POOL, padded
from .threads import Job

_CHUNK = 8 * MiB
_CHUNKS_ALIVE = 4  # One is copied and one is sent, and earlier ones take a moment to come back.


class GpuPart(Part):
    """One tensor on a GPU. Reading it must wait for `view.ready`."""

    __slots__ = ("device", "view")

    def __init__(self, view: View) -> None:
        super().__init__(view.array.nbytes, [])
        self.view = view
        self.device = view.device.index or 0

    def slices(self, limit: int) -> list[View]:
        view = self.view
        if self.size <= limit:
            return [view]
        whole = view.array.reshape(-1) if view.array.flags.c_contiguous else view.array
        return [view.but(piece, view.dtype) for piece in split(whole, limit)]

    def chunks(self) -> Iterator[memoryview]:
        return _GpuRun([self]).chunks()


class _GpuRun(Part):
    """Parts that follow each other in a body, and so can share chunks."""

    __slots__ = ("_parts",)

    def __init__(self, parts: list[GpuPart]) -> None:
        super().__init__(sum(part.size for part in parts), [])
        self._parts = parts

    def chunks(self) -> Iterator[memoryview]:
        chunk, wanted = None, min(self.size, _CHUNKS_ALIVE * _CHUNK)
        for pieces, size in self._batches():
            job = Job(partial(_download, pieces, size, wanted))
            try:
                job.start()
                if chunk is not None:
                    yield chunk
                chunk = job.task.result()
            finally:
                job.end()  # The sender may free its tensors as soon as the body is given up.
        if chunk is not None:
            yield chunk

    def _batches(self) -> Iterator[tuple[list[Piece], int]]:
        pieces: list[Piece] = []
        size = 0
        for part in self._parts:
            for piece in part.slices(_CHUNK):
                if size + piece.array.nbytes > _CHUNK:
                    yield pieces, size
                    pieces, size = [], 0
                pieces.append((piece, size))
                size += piece.array.nbytes
        if size:
            yield pieces, size


def in_runs(parts: Sequence[Part]) -> Sequence[Part]:
    """The same bytes, with each run of GPU parts as one part."""
    if GpuPart not in map(type, parts):
        return parts
    runs: list[Part] = []
    for kind, run in itertools.groupby(parts, type):
        alike: list[Any] = list(run)
        runs += [_GpuRun(alike)] if kind is GpuPart else alike
    return runs


def _by_gpu(pieces: list[Piece]) -> dict[int, list[Piece]]:
    groups: dict[int, list[Piece]] = defaultdict(list)
    for piece in pieces:
        groups[piece[0].device.index or 0].append(piece)
    return groups


def _download(pieces: list[Piece], size: int, wanted: int) -> memoryview:
    chunk = POOL.allocate_scratch(size, PINNED, pieces[0][0].device.index or 0, wanted)
    with streams() as stream_on:
        for gpu, sources in _by_gpu(pieces).items():
            stream_on(gpu).gather(chunk, sources)
    return raw_bytes(chunk.array)


def _upload(chunk: View, pieces: list[Piece]) -> None:
    with streams() as stream_on:
        for gpu, targets in _by_gpu(pieces).items():
            stream_on(gpu).scatter(address(chunk.array), targets)


class Uploads:
    """Fills the GPU tensors of one message, whose bytes are at most `total`, from its link.

    They are complete after `finish`. After an error, `abandon` must be called instead.
    """

    def __init__(self, total: int) -> None:
        self._total = total
        self._chunk: View | None = None
        self._pieces: list[Piece] = []
        self._used = 0  # Of the chunk.
        self._job: Job[None] | None = None

    def fill(self, target: View, read_into: Callable[[memoryview], None]) -> None:
        """`target` is flat bytes."""
        for array in split(target.array, _CHUNK):
            if self._chunk is not None and self._used + len(array) > len(self._chunk.array):
                self._flush()
            if self._chunk is None:
                size, wanted = min(self._total, _CHUNK), min(self._total, _CHUNKS_ALIVE * _CHUNK)
                self._chunk = POOL.allocate_scratch(size, PINNED, target.device.index or 0, wanted)
            read_into(self._chunk.array[self._used : self._used + len(array)].data)
            self._pieces.append((target.but(array, target.dtype), self._used))
            self._used += padded(len(array))

    def _flush(self) -> None:
        self._wait()
        if self._chunk is not None:
            self._job = Job(partial(_upload, self._chunk, self._pieces))
            self._chunk, self._pieces, self._used = None, [], 0
            self._job.start()

    def _wait(self) -> None:
        if self._job is not None:
            self._job.task.result()

    def finish(self) -> None:
        self._flush()
        self._wait()

    def abandon(self) -> None:
        """Once this returns, nothing writes to the targets."""
        if self._job is not None:
            self._job.end()

"""A peer's vaults, mapped copy-on-write."""

import mmap
import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import forks, usage
from ..dtypes import Array
from ..errors import InvalidArgumentError, ResourceExhaustedError
from ..steward import IDLE_PERIOD
from . import libc, memfd
from .arena import MAX_ADDRESS_SPACE
from .block import BORROWED, FLAGS, OFFSET_MASK, RETIRE, SEGMENT_SHIFT, Block, Home
from .holes import check_filled
from .notices import Notices
from .spans import Spans
from .vault import SealedFile, Tenancy

_MAX_UNCLAIMED = 1024
_MAX_WARM = 8


@dataclass
class _Claimed:
    file: tuple[int, int]  # Its inode and its size.
    parts: Spans = field(default_factory=Spans)
    forked: bool = False  # A child may read it for good.


class Borrowed(Home):
    """A mapping is reported free when the last tensor on it has gone.

    One that is only copied from is kept a while, to save the next message its page faults.
    """

    kind = "store"

    def __init__(self, notices: Notices, same_user: bool) -> None:
        super().__init__()
        self._same_user = same_user
        self.passes_on = False  # A store can give its readers what a writer gave it.
        self._files: dict[int, SealedFile] = {}
        self._notices = notices
        self._unclaimed: dict[int, tuple[Any, tuple[int, int]]] = {}
        self._live: dict[int, _Claimed] = {}
        self.reports: deque[int] = deque()
        self._refused = 0  # The last one.
        self._warm: dict[tuple[int, int], list[Any]] = {}  # By file: [mapping, when to drop it].
        self._failure = ""
        forks.before(self, Borrowed._note_fork)
        forks.in_child(self, Borrowed._forget)
        usage.register(self)

    def usage(self) -> tuple[int, int]:
        """A tensor keeps the whole file that it is in, however many mappings that has."""
        with forks.LOCK:
            self._reap()
            in_use = {claimed.file for claimed in self._live.values()}
            return sum(size for _, size in in_use), sum(n for _, n in self._warm.keys() - in_use)

    def add(self, number: int, fd: int | None, size: int) -> None:
        if number == self._refused:  # The numbers have come round.
            self._refused = 0
        try:
            if fd is None:
                raise OSError("this process is out of file descriptors")
            mapped = sum(len(buffer) for buffer, _ in list(self._unclaimed.values()))
            if len(self._unclaimed) >= _MAX_UNCLAIMED or mapped + size > MAX_ADDRESS_SPACE:
                raise OSError("the peer has shared too much")
            if size > memfd.checked_size(fd):
                raise OSError("it is shorter than the peer says")
            file, sealed = (os.fstat(fd).st_ino, size), memfd.is_sealed_against_writers(fd)
            if not (sealed or self._same_user):  # That seal also forbids making holes later.
                raise OSError("it is not sealed against writers")
            check_filled(fd, size, exactly=not self._same_user and file not in self._warm)
            self._unclaimed[number] = libc.map_file(fd, size, mmap.MAP_PRIVATE), file
            if self.passes_on and sealed and SealedFile.is_affordable():
                self._files[number] = SealedFile(os.dup(fd))
        except OSError as error:
            self._failure = str(error)

    def knows(self, block: int) -> bool:
        return block >> SEGMENT_SHIFT in self._unclaimed or block >> SEGMENT_SHIFT in self._live

    def adopt(self, block: int, size: int, read_only: bool) -> Array:
        number, offset = block >> SEGMENT_SHIFT, block & OFFSET_MASK & ~FLAGS
        owner = lease() if (lease := self.leases.get(number)) else None
        if owner is None:
            owner = self._claim(number, read_only)
        if offset + size > len(owner):
            raise InvalidArgumentError(f"a part has {size} bytes at {offset}, past its segment")
        if not self._live[number].parts.add(offset, size):
            raise InvalidArgumentError("a part overlaps a block that is still in use")
        return np.ndarray(size, np.uint8, owner, offset)

    def _claim(self, number: int, read_only: bool) -> Block:
        if number in self._live:
            raise InvalidArgumentError("a part names a segment that belonged to an earlier frame")
        if number not in self._unclaimed and self._failure:
            raise ResourceExhaustedError(f"cannot map the sender's memory: {self._failure}")
        if number not in self._unclaimed:
            raise InvalidArgumentError("a part names a segment that was never shared")
        buffer, file = self._unclaimed.pop(number)
        with forks.LOCK:
            if read_only and (file in self._warm or len(self._warm) < _MAX_WARM):
                entry = self._warm.setdefault(file, [buffer, 0.0])
                buffer, entry[1] = entry[0], 0.0
            owner = self._lease(number, buffer, 0, len(buffer))
            self._live[number] = _Claimed(file)
        return owner

    def tenancy(self, owner: Block, array: Array) -> Tenancy | None:
        """What lets other peers map the vault that `array` is the whole of."""
        file = self._files.get(owner.id)
        if file is None or array.nbytes != owner.nbytes:
            return None
        tenancy = Tenancy(file, owner)
        tenancy.used = len(owner)
        return tenancy

    def drop(self, number: int) -> None:
        """Its frame will never come."""
        if self._unclaimed.pop(number, None) is not None:
            self._files.pop(number, None)

    def refuse(self, block: int) -> None:
        number = block >> SEGMENT_SHIFT
        self._unclaimed.pop(number, None)
        if number not in self._live and number != self._refused:
            self._refused = number
            self._files.pop(number, None)
            self._notices.send(freed=[number << SEGMENT_SHIFT | BORROWED])

    def _free(self, block: int) -> None:
        if (claimed := self._live.pop(block, None)) is not None:
            file = self._files.pop(block, None)
            retire = claimed.forked or (file is not None and not file.reusable)
            self.reports.append(block << SEGMENT_SHIFT | BORROWED | RETIRE * retire)

    def flush(self) -> None:
        with forks.LOCK:
            self._reap()
            while self.reports:
                self._notices.send(freed=[self.reports.popleft()])

    def tend(self, now: float) -> bool:
        self.flush()
        with forks.LOCK:
            for entry in self._warm.values():
                entry[1] = entry[1] or now + 2 * IDLE_PERIOD
            self._warm = {file: entry for file, entry in self._warm.items() if entry[1] > now}
        return bool(self._warm)

    def close(self) -> None:
        self._unclaimed, self._warm, self._files = {}, {}, {}

    def _note_fork(self) -> None:
        for number, claimed in self._live.items():
            claimed.forked |= self.leases[number]() is not None

    def _forget(self) -> None:
        self.close()
        self.enlisted = True

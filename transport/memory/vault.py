"""Memory that one process writes once, and any number of peers map copy-on-write."""

import itertools
import mmap
import os
import weakref
from collections import deque
from time import monotonic
from typing import Any, ClassVar

from .. import forks, usage
from ..finalizers import when_gone
from ..interrupts import guarded, raise_if_interrupt
from ..limits import MiB
from ..shortage import max_descriptors
from ..steward import IDLE_PERIOD, STEWARD
from ..workers import WORKERS, shielded
from . import libc, memfd
from .block import BORROWED, FIRST_LENT, RETIRE, SEGMENT_SHIFT, Block, Home, whole_pages
from .huge import HUGE_PAGES, HugeExtent
from .notices import Notices

VAULT_FROM = MiB  # A vault takes a descriptor, so smaller values stay on the heap.
_MAX_VAULTS = 1024
_MAX_SPARES = 4


class SealedFile:
    """A vault's descriptor. A process keeps only so many, and copies instead when it has them."""

    _all: ClassVar[set[weakref.ref["SealedFile"]]] = set()

    def __init__(self, fd: int) -> None:
        self.fd = fd
        when_gone(self, os.close, fd)
        self._all.add(weakref.ref(self, self._all.discard))
        self.buffer: Any = None
        self.touched = 0  # The seal also forbids giving pages back.
        self.huge = HugeExtent(0)
        self.reusable = True
        self.purpose = ""

    @classmethod
    def is_affordable(cls) -> bool:
        return len(cls._all) < min(_MAX_VAULTS, max_descriptors() // 4)


class Vault(SealedFile):
    """Sealed against every writer but our own mapping, which was made first."""

    def __init__(self, size: int) -> None:
        planned, size = size, size + whole_pages(size // 8)
        super().__init__(memfd.create(size))
        self.huge = HugeExtent(planned)  # Only so much is sure to be used.
        self.buffer = libc.map_file(self.fd, size, mmap.MAP_SHARED)
        memfd.seal(self.fd, against_writers=True)


def _new_vault(size: int) -> Vault | None:
    try:
        return Vault(size) if SealedFile.is_affordable() else None
    except (AttributeError, OSError):
        return None


class Tenancy:
    """One use of a vault. It ends with the last array on `owner`, here and at every peer."""

    def __init__(self, vault: SealedFile, owner: Block) -> None:
        self.vault, self.owner = vault, owner
        self.used = 0

    def take(self, size: int) -> int | None:
        """The offset of `size` bytes."""
        offset = self.used
        if offset + whole_pages(size) > len(self.owner):
            return None
        self.used += whole_pages(size)
        self.vault.touched = max(self.vault.touched, self.used)
        return offset

    def prepare(self, start: int) -> None:
        """Make the pages that were taken from `start` on, just before they are written."""
        HUGE_PAGES.make(self.vault.buffer, *self.vault.huge.extend(start, self.used))


class Vaults(Home):
    """Writing to pages that exist is twenty times as fast, so spare vaults are kept a while."""

    kind = "store"

    def __init__(self) -> None:
        super().__init__()
        self._in_use: dict[int, Vault] = {}
        self._spares: deque[tuple[float, Vault]] = deque(maxlen=_MAX_SPARES)
        self._numbers = itertools.count()
        forks.before(self, Vaults._retire)
        forks.in_child(self, Vaults._forget)
        usage.register(self)

    def _retire(self) -> None:
        """A child goes on reading the versions that it inherits."""
        for number, vault in self._in_use.items():
            vault.reusable &= self.leases[number]() is None

    def _forget(self) -> None:
        """A child must never write to its parent's."""
        self._spares, self.enlisted = deque(maxlen=_MAX_SPARES), False
        for vault in self._in_use.values():
            vault.reusable = False
        self._reap()

    def usage(self) -> tuple[int, int]:
        with forks.LOCK:
            self._reap()
            idle = sum(vault.touched for _, vault in self._spares)
            return sum(vault.touched for vault in self._in_use.values()), idle

    def open(self, purpose: str, size: int) -> Tenancy | None:
        """Room for `size` bytes. None if descriptors are short, or there is no memfd."""
        return guarded(self._open, purpose, whole_pages(size))

    def _open(self, purpose: str, size: int) -> Tenancy | None:
        STEWARD.start()
        with forks.LOCK:
            self._reap()
            vault = self._spare(purpose, size)
        if (vault := vault or shielded(_new_vault, size)) is None:
            return None
        vault.purpose = purpose
        with forks.LOCK:
            owner = self._lease(next(self._numbers), vault.buffer, 0, len(vault.buffer))
            self._in_use[owner.id] = vault
        return Tenancy(vault, owner)

    def _spare(self, purpose: str, size: int) -> Vault | None:
        for entry in self._spares:
            vault = entry[1]
            if vault.purpose == purpose and vault.touched <= 1.25 * size <= 1.25 * len(
                vault.buffer
            ):
                self._spares.remove(entry)
                return vault
        return None

    def _free(self, block: int) -> None:
        vault = self._in_use.pop(block, None)
        if vault is not None and vault.reusable:
            self._spares.append((monotonic(), vault))

    def tend(self, now: float) -> bool:
        with forks.LOCK:
            self._reap()
            expired = [entry for entry in self._spares if now - entry[0] > 2 * IDLE_PERIOD]
            for entry in expired:
                self._spares.remove(entry)
        if expired:
            WORKERS.start_or_run(expired.clear)  # Freeing gigabytes takes a while.
        return bool(self._spares)


class Shares:
    """The vaults that one peer has mapped. Each message gets its own mapping and number."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._open: dict[int, Tenancy] = {}
        self._numbers = (1 + count % (FIRST_LENT - 1) for count in itertools.count())
        self._closed = False

    def share(self, tenancy: Tenancy) -> int:
        """The id of the vault's first byte, or 0."""
        with forks.LOCK:
            if self._closed or len(self._open) >= FIRST_LENT // 2:
                return 0
            number = next(number for number in self._numbers if number not in self._open)
            self._open[number] = tenancy
        try:
            self._notices.send_now(tenancy.vault.fd, added=number, sealed_size=tenancy.used)
        except OSError as error:
            raise_if_interrupt(error)
            self._open.pop(number, None)
            return 0
        return number << SEGMENT_SHIFT | BORROWED

    def withdraw(self, block: int) -> None:
        """The peer mapped it on being told, and no frame will name it now."""
        if (tenancy := self._open.pop(number := block >> SEGMENT_SHIFT, None)) is not None:
            self._notices.send(dropped=number, sealed_size=tenancy.used)

    def give_back(self, report: int) -> None:
        number = report >> SEGMENT_SHIFT
        if report & RETIRE and (tenancy := self._open.get(number)) is not None:
            tenancy.vault.reusable = False
        self._open.pop(number, None)

    def close(self) -> None:
        """A reader still sees changes to the pages that it has not written."""
        self._closed = True
        for number in list(self._open):
            self.give_back(number << SEGMENT_SHIFT | RETIRE)

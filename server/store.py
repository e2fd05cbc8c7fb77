"""Versioned values in memory, such as a trainer's weights for its workers."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from ..transport import forks, places, selection
from ..transport.deadline import NEVER, Deadline
from ..transport.device import DeviceLike
from ..transport.encode import encode
from ..transport.errors import InvalidArgumentError, ResourceExhaustedError
from ..transport.form import Form
from ..transport.gpu.devices import DEVICES
from ..transport.interrupts import guarded, insist
from ..transport.limits import MAX_HEADER, SILENCE, default_max_memory, format_size, parse_size
from ..transport.memory.vault import Vaults
from ..transport.packed import Packed
from ..transport.placement import Placement
from ..transport.plan import Leaf
from ..transport.resident import InGpu, Resident
from ..transport.targets import Targets
from ..transport.tree import Path, map_tensors
from ..transport.upload import Upload
from ..transport.watch import Found, Watch
from .catalog import Catalog
from .version import Builder, Version
from .writes import Write, Writes

T = TypeVar("T")

_ROOM_NAP = 0.002


class Store:
    """Give it to a server. It keeps the newest `keep` versions of each key, within `limit` bytes.

    Nothing is evicted to make room. A put may use that of the version which it replaces, so
    while it runs, the two exist side by side beyond the limit.
    """

    def __init__(self, limit: int | str | None = None, keep: int = 1) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise InvalidArgumentError("keep must be 1 or more")
        self.limit = default_max_memory() // 2 if limit is None else parse_size(limit)
        self.keep = keep
        self.catalog = Catalog()
        self._writes = Writes()
        self._vaults = Vaults()

    @property
    def used(self) -> int:
        """The bytes of the versions that are kept, and of the puts that are under way."""
        return self.catalog.cost + sum(write.reserved for write in list(self._writes.open))

    def put(self, key: str, value: Any, *, version: int | None = None) -> int:
        """Store a value, or an iterator of (name, tensor), atomically. Gives its version.

        `version` must be above the key's newest. Without it, the store picks one.
        """
        return self.put_value(Write(key, version), value)

    def put_value(self, write: Write, value: Any) -> int:
        def take_apart() -> int:
            upload = Upload(value)
            return self._build(write, upload.size, upload.nbytes, upload.items())

        return self._run(write, take_apart)

    def put_items(self, write: Write, size: int | None, nbytes: int, items: Iterable[Any]) -> int:
        """`put`, for what an Upload has made."""
        return self._run(write, partial(self._build, write, size, nbytes, items))

    def put_packed(self, write: Write, packed: Packed) -> int:
        """`put`, for a value that its writer has laid out."""

        def adopt() -> int:
            packed.settle(self._vaults, write.key)
            return self._commit(write, Version(packed, packed.nbytes, packed.cost))

        return self._run(write, adopt)

    def delete(self, key: str) -> None:
        """Forget every version. Readers keep what they have."""
        self.remove(Write(key))

    def remove(self, write: Write) -> None:
        """`delete`, for a write that its caller may have given up."""

        def forget() -> None:
            with forks.LOCK:
                write.check()
                forgotten = self.catalog.remove(write.key)
                self._writes.end(write)
            del forgotten  # Freeing memory is too slow to do under the lock.

        self._run(write, forget)

    def _run(self, write: Write, step: Callable[[], T]) -> T:
        """Run a write, which holds nothing afterwards, however it ended."""

        def begin_and_run() -> T:
            try:
                self._writes.begin(write)
                return step()
            except BaseException:
                insist(clean_up)
                raise

        def clean_up() -> None:
            self._writes.end(write)
            self.catalog.repair(write.key)

        return guarded(begin_and_run)

    def _build(self, write: Write, size: int | None, nbytes: int, items: Iterable[Any]) -> int:
        def reserve(count: int) -> None:
            self._with_room(write, count, partial(write.reserve, count))

        # A put that cannot succeed is refused before its bytes are sent.
        self._with_room(write, nbytes, partial(self.catalog.check_number, write.key, write.version))
        builder = Builder(write.key, size, self.limit, self._vaults, reserve)
        for item in items:
            if isinstance(item, dict) and "skeleton" in item:
                encode(("value",), item["skeleton"])  # What cannot be got is not kept.
                return self._commit(write, builder.finish(item["skeleton"]))
            builder.add(item.pop("pieces", None) if isinstance(item, dict) else None)
        raise InvalidArgumentError("the put ended before its last item")

    def _commit(self, write: Write, version: Version) -> int:
        def add() -> object:
            write.check()
            replaced = self.catalog.add(write.key, version, write.version, self.keep)
            self._writes.end(write)
            return replaced  # So that its memory is freed only after the lock is released.

        self._with_room(write, version.cost - write.reserved, add)
        return version.number

    def _with_room(self, write: Write, count: int, step: Callable[[], T]) -> T:
        """Run a step under the lock, once the write has room for `count` more bytes.

        The only room that it waits for is that of puts which have ended, and are letting it go.
        """
        patience = None
        while True:
            with forks.LOCK:
                others = list(self._writes.open)
                if count < 0 or self._fits(write.key, count, others):
                    return step()
                write.check()
                patience = patience or NEVER.within(SILENCE)
                live = [other for other in others if not other.is_over()]
                if patience.is_over() or not self._fits(write.key, count, live):
                    raise ResourceExhaustedError(
                        f"the store is full: it has {format_size(self.used)} of "
                        f"{format_size(self.limit)} in use, and {places.quote(write.key)} needs "
                        f"{format_size(count)} more"
                    )
            time.sleep(_ROOM_NAP)

    def _fits(self, key: str, count: int, writes: list[Write]) -> bool:
        """A key that is being replaced counts as the larger of its old and its new value."""
        arriving = {key: count}
        for write in writes:
            arriving[write.key] = arriving.get(write.key, 0) + write.reserved
        needed = self.catalog.cost
        for name, size in arriving.items():
            needed += max(0, size - self.catalog.replaced(name, self.keep))
        return needed <= self.limit

    def lookup(self, key: str, version: int | None, select: Any, copy: bool) -> tuple[int, Any]:
        """A version's number, and the selected part of it, ready to be sent."""
        found = self.catalog.find(key, version)
        if select is None and isinstance(found.content, Packed):
            return found.number, found.content
        value = selection.apply(found.value, select)
        if copy and found.on_gpu:
            value = map_tensors(value, _unshared, "value")
        return found.number, value

    def get(
        self,
        key: str,
        *,
        version: int | None = None,
        select: Any = None,
        into: Any = None,
        framework: str | None = None,
        device: DeviceLike | None = None,
        copy: bool = True,
    ) -> Any:
        """As a client's `get`."""
        if into is not None:
            into = Targets(into, exhaustive=True, partial=select is not None)
        form = Form(framework, device, into)
        return guarded(self._read, key, version, selection.to_wire(select), copy, form)

    def _read(self, key: str, version: int | None, select: Any, copy: bool, form: Form) -> Any:
        _, value = self.lookup(key, version, select, copy)
        value = value.unpack() if isinstance(value, Packed) else value
        leaves: dict[Path, Leaf] = {}
        map_tensors(value, lambda tensor, path: leaves.setdefault(path, _leaf(tensor, path)), "")
        placement = Placement(list(leaves.values()), "value", form)

        def present(tensor: Resident, path: Path) -> Any:
            view = tensor.view
            if not view.dtype.itemsize:
                return view.array.copy()
            alias = view.but(view.array.view(), view.dtype)
            return placement.present(alias, leaves[path], must_copy=type(tensor) is not InGpu)

        return placement.finish(map_tensors(value, present, "value"))

    def inspect(self, key: str, version: int | None = None) -> dict[str, Any]:
        """A version's number and size, and the dtype and shape of each of its tensors."""
        found = self.catalog.find(key, version)
        tensors = {}
        room = MAX_HEADER  # A long key is repeated in the name of each tensor under it.

        def note(tensor: Resident, path: Path) -> None:
            nonlocal room
            name = path[0] if len(path) == 1 else ".".join(map(str, path))
            if (room := room - len(str(name))) < 0:
                raise ResourceExhaustedError(
                    f"the names of its tensors are over the limit of {format_size(MAX_HEADER)}"
                )
            tensors[name] = {"dtype": tensor.view.dtype.name, "shape": tensor.view.array.shape}

        map_tensors(found.value, note, "value")
        return {"version": found.number, "nbytes": found.nbytes, "tensors": tensors}

    def keys(self) -> dict[str, dict[str, Any]]:
        """For each key its newest "version", the "nbytes" of that, and all "versions" kept."""
        return {
            key: {
                "version": versions[-1].number,
                "nbytes": versions[-1].nbytes,
                "versions": [version.number for version in versions],
            }
            for key, versions in self.catalog.snapshot().items()
        }

    def watch(self, key: str, timeout: float | None = None) -> Watch:
        """The current version once there is one, and then always the newest."""
        return _LocalWatch(self.catalog, key, timeout)


class _LocalWatch(Watch):
    def __init__(self, catalog: Catalog, key: str, timeout: float | None) -> None:
        super().__init__(key, timeout)
        self._catalog = catalog

    def _poll(self, cursor: int, patience: Deadline) -> Found:
        def check() -> None:
            self._check_open()
            self._deadline.check()

        until = min(patience.at, self._deadline.at)
        return self._catalog.next_change(self._key, cursor, until, check)


def _unshared(tensor: Resident, path: Path) -> Resident:
    """A reader could write to GPU memory that it is given in place, so that is asked for."""
    return Resident(tensor.view) if type(tensor) is InGpu else tensor


def _leaf(tensor: Resident, path: Path) -> Leaf:
    view = tensor.view
    gpu = b"" if view.device.index is None else DEVICES.uuids[view.device.index]
    return Leaf.local(path, view, gpu)

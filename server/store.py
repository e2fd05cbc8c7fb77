"""Versioned values in memory, such as a trainer's weights for its workers."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

from ..transport import places, selection
from ..transport.builtin import Change
from ..transport.deadline import CURRENT, Deadline
from ..transport.device import DeviceLike
from ..transport.encode import encode
from ..transport.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from ..transport.form import Form
from ..transport.gpu.devices import DEVICES
from ..transport.limits import MAX_HEADER, default_max_memory, format_size, parse_size
from ..transport.memory.vault import Vaults
from ..transport.packed import Packed
from ..transport.placement import Placement
from ..transport.plan import Leaf
from ..transport.resident import InGpu, Resident
from ..transport.targets import Targets
from ..transport.tree import Path, map_tensors
from ..transport.upload import Upload
from .version import Builder, Version

_MAX_KEY = 1024
_WATCH_NAP = 1.0  # How long a watcher may have gone unnoticed.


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
        self.used = 0  # By the versions that are kept, and by puts that are under way.
        self._keys: dict[str, list[Version]] = {}
        self._arriving: Counter[str] = Counter()
        self._highest_deleted = 0
        self._changed = threading.Condition()
        self._vaults = Vaults()

    def put(self, key: str, value: Any) -> int:
        """Store a value, or an iterator of (name, tensor), atomically. Gives its version."""
        upload = Upload(value)
        return self.receive(key, upload.size, upload.nbytes, upload.items())

    def receive(self, key: str, size: int | None, nbytes: int, items: Iterable[Any]) -> int:
        """`put`, for what an Upload has made."""
        _check_key(key)
        reserved = 0

        def reserve(count: int) -> None:
            nonlocal reserved
            with self._changed:
                self._check_room(key, count)
                self.used += count
                self._arriving[key] += count
                reserved += count

        try:
            with self._changed:
                self._check_room(key, nbytes)
            builder = Builder(key, size, self.limit, self._vaults, reserve)
            for item in items:
                if not isinstance(item, dict) or "skeleton" not in item:
                    builder.add(item.pop("pieces", None) if isinstance(item, dict) else None)
                    continue
                encode(("value",), item["skeleton"])  # What cannot be got is not kept.
                version = builder.finish(item["skeleton"])
                with self._changed:
                    self._check_room(key, 0)
                    self._arriving -= Counter({key: reserved})
                    reserved = 0
                    return self._commit(key, version)
            raise InvalidArgumentError("the put ended before its last item")
        finally:
            with self._changed:
                self.used -= reserved
                self._arriving -= Counter({key: reserved})

    def adopt(self, key: str, packed: Packed) -> int:
        """`put`, for a value that its writer has laid out."""
        _check_key(key)
        packed.settle(self._vaults, key)
        with self._changed:
            self._check_room(key, packed.cost)
            self.used += packed.cost
            return self._commit(key, Version(packed, packed.nbytes, packed.cost))

    def _check_room(self, key: str, count: int) -> None:
        """A key that is being replaced counts as the larger of its old and its new value."""
        arriving = self._arriving + Counter({key: count})
        overlap = sum(min(size, self._replaced(name)) for name, size in arriving.items())
        if count >= 0 and self.used + count - overlap > self.limit:
            raise ResourceExhaustedError(
                f"the store is full: it has {format_size(self.used)} of {format_size(self.limit)} "
                f"in use, and {places.quote(key)} needs {format_size(count)} more"
            )

    def _replaced(self, key: str) -> int:
        versions = self._keys.get(key, [])
        return versions[0].cost if len(versions) >= self.keep else 0

    def _commit(self, key: str, version: Version) -> int:
        versions = self._keys.setdefault(key, [])
        version.number = 1 + (versions[-1].number if versions else self._highest_deleted)
        versions.append(version)
        while len(versions) > self.keep:  # `serve --keep` may have lowered it.
            self.used -= versions.pop(0).cost
        self._changed.notify_all()
        return version.number

    def _find(self, key: str, version: int | None) -> Version:
        if not isinstance(key, str) or not isinstance(version, int | None):
            raise InvalidArgumentError("a key is text, and a version is an int")
        with self._changed:
            versions = list(self._keys.get(key, ()))
        if not versions:
            raise NotFoundError(f"the store has no key {places.quote(key)}")
        for candidate in reversed(versions):
            if version in (None, candidate.number):
                return candidate
        kept = [candidate.number for candidate in versions]
        raise NotFoundError(
            f"{places.quote(key)} has no version {places.quote(version)}: it keeps {kept}"
        )

    def lookup(self, key: str, version: int | None, select: Any, copy: bool) -> tuple[int, Any]:
        """A version's number, and the selected part of it, ready to be sent."""
        found = self._find(key, version)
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
        _, value = self.lookup(key, version, selection.to_wire(select), copy)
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
        found = self._find(key, version)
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
        with self._changed:
            return {
                key: {
                    "version": versions[-1].number,
                    "nbytes": versions[-1].nbytes,
                    "versions": [version.number for version in versions],
                }
                for key, versions in self._keys.items()
            }

    def delete(self, key: str) -> None:
        """Forget every version. Readers keep what they have, and version numbers go on rising."""
        with self._changed:
            newest = self._find(key, None)
            self._highest_deleted = max(self._highest_deleted, newest.number)
            self.used -= sum(version.cost for version in self._keys.pop(key))

    def watch(self, key: str, timeout: float | None = None) -> Iterator[Change]:
        """The current version once there is one, and then always the newest."""
        return self.changes(key, CURRENT.get().within(timeout))

    def changes(self, key: str, deadline: Deadline) -> Iterator[Change]:
        if not isinstance(key, str):
            raise InvalidArgumentError("a key is text")
        seen = 0
        while True:
            with self._changed:
                while not (versions := self._keys.get(key)) or versions[-1].number <= seen:
                    deadline.check()
                    self._changed.wait(min(_WATCH_NAP, deadline.at - monotonic()))
                change = Change(key, versions[-1].number, versions[-1].nbytes)
                del versions
            seen = change.version
            yield change


def _check_key(key: object) -> None:
    if not isinstance(key, str) or not 0 < len(key) <= _MAX_KEY:
        raise InvalidArgumentError(f"a key must be text of 1 to {_MAX_KEY} characters")


def _unshared(tensor: Resident, path: Path) -> Resident:
    """A reader could write to GPU memory that it is given in place, so that is asked for."""
    return Resident(tensor.view) if type(tensor) is InGpu else tensor


def _leaf(tensor: Resident, path: Path) -> Leaf:
    view = tensor.view
    gpu = b"" if view.device.index is None else DEVICES.uuids[view.device.index]
    return Leaf.local(path, view, gpu)

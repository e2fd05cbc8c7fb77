"""The store, as built-in methods of a server."""

from collections.abc import Iterator
from typing import Any

from ..transport import builtin
from ..transport.deadline import CURRENT, NEVER
from ..transport.errors import InvalidArgumentError, UnsupportedError
from ..transport.form import Form
from ..transport.latest import NOTHING_SEEN
from ..transport.packed import Packed
from ..transport.watch import Found
from .service import Service, going_away
from .store import Store
from .stream import Stream
from .writes import Write


def _is_size(number: object) -> bool:
    return isinstance(number, int) and 0 <= number < 1 << 63


class StoreMethods:
    def __init__(self, service: Service) -> None:
        self.store: Store | None = None
        self._service = service
        handles = Form("tensor")
        handles.audience = object()  # So that GPU tensors can be kept where they arrive.
        for name, function in {
            builtin.PUT: self._put,
            builtin.PUT_PIECES: self._put_pieces,
            builtin.UPLOAD: self._upload,
            builtin.GET: self._get,
            builtin.READ: self._read,
            builtin.INSPECT: lambda key, version=None: self.required.inspect(key, version),
            builtin.KEYS: lambda: self.required.keys(),
            builtin.DELETE: self._delete,
            builtin.WATCH: self._watch,
            builtin.NEXT_CHANGE: self._next_change,
        }.items():
            service.add_builtin(name, function, handles)
        service.add_builtin(builtin.PUT_PACKED, self._put_packed)

    @property
    def required(self) -> Store:
        if self.store is None:
            raise UnsupportedError('the server has no store: give it store=tw.Store("8GiB")')
        return self.store

    def _put(self, key: str, value: Any, version: int | None = None) -> int:
        return self.required.put_value(_write(key, version), value)

    def _put_packed(
        self,
        key: str,
        head: bytes,
        inline: bytes,
        offsets: Any,
        image: Any,
        version: int | None = None,
        ids: bytes = b"",
    ) -> int:
        store, write = self.required, _write(key, version, ids)
        return store.put_packed(write, Packed(head, inline, offsets, image))

    def _put_pieces(
        self, key: str, size: int, items: list[Any], version: int | None = None, ids: bytes = b""
    ) -> int:
        return self._upload(items, key, size, 0, version, ids)  # type: ignore[arg-type]

    def _upload(
        self,
        items: Stream,
        key: str,
        size: int | None = None,
        nbytes: int = 0,
        version: int | None = None,
        ids: bytes = b"",
    ) -> int:
        sizes = [nbytes] if size is None else [nbytes, size]
        if not (all(map(_is_size, sizes)) and isinstance(items, Stream | list)):
            raise InvalidArgumentError("a put needs its sizes as ints, and its items")
        return self.required.put_items(_write(key, version, ids), size, nbytes, items)

    def _delete(self, key: str, ids: bytes = b"") -> None:
        self.required.remove(_write(key, None, ids))

    def _read(
        self, key: str, version: int | None = None, select: Any = None, copy: bool = True
    ) -> Any:
        return self.required.lookup(key, version, select, copy is not False)[1]

    def _get(self, key: str, version: int | None = None, select: Any = None) -> dict[str, Any]:
        number, value = self.required.lookup(key, version, select, copy=True)
        return {"version": number, "value": value}

    def _watch(self, key: str) -> Iterator[dict[str, Any]]:
        """For plain gRPC clients. It cannot know when they read, so it sends at once."""
        cursor = NOTHING_SEEN
        while found := self._wait(key, cursor, None):
            cursor, change = found
            yield change._asdict()

    def _next_change(self, key: str, cursor: int, wait: float | None) -> dict[str, Any] | None:
        if not isinstance(cursor, int):
            raise InvalidArgumentError("a cursor is an int")
        found = self._wait(key, cursor, wait)
        return None if found is None else found[1]._asdict() | {"stamp": found[0]}

    def _wait(self, key: str, cursor: int, wait: float | None) -> Found:
        call = CURRENT.get()

        def check() -> None:
            if self._service.draining:  # A watch never ends, so a drain must not wait for it.
                raise going_away()
            call.check()

        until = min(call.at, NEVER.within(wait).at)
        return self.required.catalog.next_change(key, cursor, until, check)


def _write(key: str, version: int | None, ids: bytes = b"") -> Write:
    """The write that the current call asks for. It may commit only while that call lasts."""
    return Write(key, version, CURRENT.get(), ids)

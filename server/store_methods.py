"""The store, as built-in methods of a server."""

from collections.abc import Iterator
from typing import Any

from ..transport import builtin
from ..transport.deadline import CURRENT, Deadline
from ..transport.errors import CancelledError, InvalidArgumentError, UnsupportedError
from ..transport.form import Form
from ..transport.packed import Packed
from .service import Service, going_away
from .store import Store
from .stream import Stream

_HANDLES = Form("tensor")


def _is_size(number: object) -> bool:
    return isinstance(number, int) and 0 <= number < 1 << 63


class StoreMethods:
    def __init__(self, service: Service) -> None:
        self.store: Store | None = None
        self._service = service
        for name, function in {
            builtin.PUT: self._put,
            builtin.PUT_PIECES: self._put_pieces,
            builtin.UPLOAD: self._upload,
            builtin.GET: self._get,
            builtin.READ: self._read,
            builtin.INSPECT: lambda key, version=None: self.required.inspect(key, version),
            builtin.KEYS: lambda: self.required.keys(),
            builtin.DELETE: lambda key: self.required.delete(key),
            builtin.WATCH: self._watch,
        }.items():
            service.add_builtin(name, function, _HANDLES)
        service.add_builtin(builtin.PUT_PACKED, self._put_packed)

    @property
    def required(self) -> Store:
        if self.store is None:
            raise UnsupportedError('the server has no store: give it store=tw.Store("8GiB")')
        return self.store

    def _put(self, key: str, value: Any) -> int:
        return self.required.put(key, value)

    def _put_packed(self, key: str, head: bytes, inline: bytes, offsets: Any, image: Any) -> int:
        return self.required.adopt(key, Packed(head, inline, offsets, image))

    def _put_pieces(self, key: str, size: int, items: list[Any]) -> int:
        return self._upload(items, key, size)  # type: ignore[arg-type]

    def _upload(
        self,
        items: Stream,
        key: str,
        size: int | None = None,
        nbytes: int = 0,
    ) -> int:
        sizes = [nbytes] if size is None else [nbytes, size]
        if not (all(map(_is_size, sizes)) and isinstance(items, Stream | list)):
            raise InvalidArgumentError("a put needs its sizes as ints, and its items")
        return self.required.receive(key, size, nbytes, items)

    def _read(
        self, key: str, version: int | None = None, select: Any = None, copy: bool = True
    ) -> Any:
        return self.required.lookup(key, version, select, copy is not False)[1]

    def _get(self, key: str, version: int | None = None, select: Any = None) -> dict[str, Any]:
        number, value = self.required.lookup(key, version, select, copy=True)
        return {"version": number, "value": value}

    def _watch(self, key: str) -> Iterator[dict[str, Any]]:
        call, service = CURRENT.get(), self._service
        deadline = Deadline(call.at, lambda: service.draining or call.is_over())
        try:
            for change in self.required.changes(key, deadline):
                yield change._asdict()
        except CancelledError:
            if service.draining:  # A watch never ends, so a drain must not wait for it.
                raise going_away() from None
            raise

"""The asyncio client's watch."""

from collections.abc import Generator
from typing import Any, Self

from ..transport.builtin import Change, to_change
from ..transport.deadline import NEVER
from .aio_streams import complete
from .watch import PollingWatch


class AsyncWatch(PollingWatch):
    """The changes of one key. After an error or a cancellation, it goes on from where it was.

    It may wait for ever, so it takes none of the client's places for calls in flight.
    """

    async def recv(self, timeout: float | None = None) -> Change:
        """The newest version, once it differs from the last one that this watch gave."""
        patience = NEVER.within(timeout)
        while True:
            self._check_open()
            call = self._open_call(cursor := self._cursor, patience)
            try:
                stamp, change = self._in_time(to_change(await complete(call)))
            finally:
                del self._calls[call]
            if self._cursor == cursor:  # Otherwise another task has taken this change.
                self._cursor = stamp
                return change

    __anext__ = recv

    def __aiter__(self) -> Self:
        return self

    async def close(self) -> None:
        self._cancel()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

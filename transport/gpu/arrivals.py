"""The GPU work for one message that is being received, gathered so that it takes few CUDA calls."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from ..device import Device
from ..view import View
from .copies import Pair, copy_all
from .pool import POOL, largest_first
from .shared import allocate_shared
from .staging import Uploads


class Arrivals:
    """`total` bounds the message's bytes. With an `audience`, its GPU memory can be exported."""

    def __init__(self, total: int, audience: object) -> None:
        self.uploads = Uploads(total)
        self.copies: list[Pair] = []
        self.after_copies: Callable[[], object] | None = None
        self.readers: set[int] = set()  # The GPUs through which it has the sender's own memory.
        self._audience = audience
        self._allocated: dict[Hashable, View] = {}

    def has_room_for(self, name: Hashable) -> bool:
        return name in self._allocated

    def allocate(self, sizes: Iterable[tuple[Any, int]], device: Device) -> None:
        """Flat bytes under each name, side by side."""
        names, ordered = zip(*largest_first(list(sizes), lambda item: item[1]), strict=True)
        if self._audience is None or device.index is None:
            views = POOL.allocate_all(ordered, device)
        else:
            views = allocate_shared(ordered, device.index, self._audience)
        self._allocated.update(zip(names, views, strict=True))

    def take(self, name: Hashable) -> View:
        return self._allocated.pop(name)

    def flush(self) -> None:
        """Finish all that has been asked for so far."""
        self.uploads.finish()
        copies, self.copies = self.copies, []
        copy_all(copies)
        if copies and self.after_copies is not None:
            self.after_copies()

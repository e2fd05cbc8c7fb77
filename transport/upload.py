"""Taking a value apart for a store, so that neither side needs room for a second copy of it.

It travels as batches of pieces, and then its skeleton: the value with each tensor replaced by
that tensor's number. A piece is [tensor, shape, like]. With a shape it begins the next tensor,
and with None it continues one. `like` is an earlier tensor that it may be equal to, or None.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import frameworks, places
from .encode import encode
from .errors import InvalidArgumentError
from .gpu.devices import DEVICES
from .gpu.events import mark
from .gpu.windows import WINDOW
from .limits import MiB
from .loan import Loan
from .memory.block import whole_pages
from .tensor import view_of
from .tree import Path, map_tensors
from .view import View, address, split

_BATCH = 8 * MiB  # It is still in the cache when the other side copies it.
_BATCH_PIECES = 4096


class Upload:
    """`max_memory` is the receiver's limit on the bytes of the messages that it holds."""

    def __init__(self, value: Any, max_memory: float = math.inf) -> None:
        # A GPU has no cache to suit, and each batch costs CUDA calls. So it fills a window.
        self._gpu_batch = int(max(_BATCH, min(WINDOW, max_memory / 4)))
        self._waiting: list[tuple[Any, int | None]] = []
        self._count = 0
        self._seen: dict[Any, int] = {}
        self._marks: dict[int, tuple[Any, ...]] = {}
        self._loans: list[Loan] = []
        self._pairs = value if isinstance(value, Iterator) else None
        self.size: int | None = None  # Of its tensors in whole pages, if that is known.
        self.nbytes = 0
        self._skeleton: Any = {}
        if self._pairs is None:
            self._skeleton = map_tensors(value, self._note, "value")
            encode(("value",), self._skeleton)  # A fault must be found before a loan is moved.
            views = [view for view, _ in self._waiting]
            self.size = sum(whole_pages(view.array.nbytes) for view in views)
            self.nbytes = sum(view.array.nbytes for view in views)

    @property
    def is_small(self) -> bool:
        return self.size is not None and self.size <= _BATCH

    def _note(self, tensor: Any, path: Path) -> Any:
        if isinstance(tensor, Loan):
            self._loans.append(tensor)
        view = tensor.peek().view if isinstance(tensor, Loan) else view_of(tensor)
        if (device := view.device.index) is not None:
            view = self._ordered(view, device, tensor)
        array = view.array
        key = address(array), array.shape, array.strides, array.dtype, view.device.index
        like = self._seen.get(key)
        # An iterator may have filled the same memory again, so there the store must compare.
        if like is not None and self._pairs is None:
            return np.int64(like)
        self._seen[key] = self._count
        self._waiting.append((view, like))
        self._count += 1
        return np.int64(self._count - 1)

    def _ordered(self, view: View, device: int, tensor: Any) -> View:
        """Its pieces may be sent from another thread, which has other current streams."""
        framework = frameworks.framework_of(tensor)
        if not DEVICES.uuids and framework in frameworks.SELF_SUFFICIENT:
            return view_of(frameworks.adapter(framework).to_host(tensor))
        DEVICES.resolve(view.device)
        if device not in self._marks:
            self._marks[device] = mark(device)
        view = view.but(view.array, view.dtype)
        view.ready += self._marks[device]
        return view

    def items(self) -> Iterator[dict[str, Any]]:
        """Each must be sent before the next is asked for."""
        for pair in self._pairs or ():
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise InvalidArgumentError("an iterator must yield (name, tensor) pairs")
            if not isinstance(pair[0], str | int) or pair[0] in self._skeleton:
                raise InvalidArgumentError(f"the name {places.quote(pair[0])} is wrong or repeated")
            self._marks.clear()
            self._skeleton[pair[0]] = map_tensors(pair[1], self._note, "value", (pair[0],))
            encode(("value",), {pair[0]: self._skeleton[pair[0]]})
            del pair
            yield from self._batches()
        yield from self._batches()
        yield {"skeleton": self._skeleton}

    def _batches(self) -> Iterator[dict[str, Any]]:
        waiting, self._waiting = self._waiting, []
        while self._loans:
            self._loans.pop().end("sent")
        batch: list[Any] = []
        size = 0
        for view, like in waiting:
            array = view.array
            shape: list[int] | None = list(array.shape)
            limit = _BATCH if view.device.index is None else self._gpu_batch
            if array.nbytes > limit and array.flags.c_contiguous and view.dtype.itemsize:
                array = array.reshape(-1)
            for piece in split(array, limit) if view.dtype.itemsize else [array]:
                if batch and (size + piece.nbytes > limit or len(batch) >= _BATCH_PIECES):
                    yield {"pieces": batch}
                    batch, size = [], 0
                batch.append([view.but(piece, view.dtype), shape, like])
                size += piece.nbytes
                shape = None
        if batch:
            yield {"pieces": batch}

"""A frame on its way out: its header, and the bytes that are still in the sender's tensors."""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .dtypes import Array
from .errors import Error, ResourceExhaustedError
from .limits import MiB
from .memory.copying import copy_one
from .view import ALIGNMENT, Origin, raw_bytes, split

CHUNK = MiB
_TINY = 2048  # Smaller tensors are cheaper to copy three times as bytes than once as arrays.
_GAPS = [bytes(size) for size in range(ALIGNMENT)]
_COLD_COPY_RATE = 1e9  # Bytes a second.


def native(array: Array) -> np.dtype[np.generic]:
    dtype = array.dtype
    return dtype if dtype.isnative else dtype.newbyteorder()


def to_bytes(array: Array) -> bytes:
    return (array if array.dtype.isnative else array.astype(native(array))).tobytes()


class Part:
    """One large tensor, or small ones packed together: arrays, each with its offset."""

    __slots__ = ("home", "origins", "pieces", "size")

    def __init__(self, size: int, pieces: list[tuple[int, Array]]) -> None:
        self.size = size
        self.pieces = pieces
        self.home: Any = None  # A Resident, if the peer may be able to use its memory in place.
        self.origins: Sequence[Origin] = ()

    def check(self) -> None:
        """A message may wait for its link, and the memory of a tensor may be freed meanwhile."""
        for origin in self.origins:
            origin.check()

    def copies(self, buffer: Any, start: int) -> list[tuple[Array, Array]]:
        """The copies, as (target, source), that lay this part out in `buffer`."""
        self.check()
        if len(self.pieces) > 1 + self.size // _TINY:
            target = np.ndarray(self.size, np.uint8, buffer, start)
            return [(target, np.frombuffer(self._packed(), np.uint8))]
        copies = []
        for offset, array in self.pieces:
            dtype = array.dtype if array.dtype.isnative else native(array)
            copies.append((np.ndarray(array.shape, dtype, buffer, start + offset), array))
        return copies

    def _packed(self) -> bytes:
        pieces: list[bytes] = []
        end = 0
        for offset, array in self.pieces:
            data = to_bytes(array)
            pieces += _GAPS[offset - end], data
            end = offset + len(data)
        return b"".join(pieces)

    def chunks(self) -> Iterator[memoryview]:
        """The part's bytes in order. No more than a chunk at a time is copied to get them."""
        self.check()
        array = self.pieces[0][1]
        if len(self.pieces) > 1:
            yield memoryview(self._packed())
        elif array.flags.c_contiguous and array.dtype.isnative:
            yield raw_bytes(array)
        else:
            for piece in split(array, CHUNK):
                copy_one(gathered := np.empty(piece.shape, native(array)), piece)
                yield raw_bytes(gathered)


class Unsent:
    """Bytes of a message that are still read from the sender's tensors as the link takes them.

    The link holds `lock` while it reads those tensors, and never waits for its peer meanwhile.
    """

    def __init__(self, size: int) -> None:
        self.lock = threading.RLock()  # After an interrupt, `finish` may find it still held.
        self.remaining = size
        self._failure = ""
        self._unfinished = threading.Lock()  # An Event takes ten times as long to make.
        self._unfinished.acquire()

    def finish(self) -> None:
        """The link is done with it, one way or the other."""
        with self.lock:
            self.remaining = 0
            self._forget()
            if self._unfinished.locked():
                self._unfinished.release()

    def detach(self) -> None:
        """Stop reading the sender's tensors, so that they may change.

        The link gets as long as a copy would take. Whatever it has not sent by then is copied.
        """
        patience = 0.001 + self.remaining / _COLD_COPY_RATE
        if self.remaining and not self._unfinished.acquire(timeout=patience):
            with self.lock:
                try:
                    self._copy_rest()
                except (Error, MemoryError) as error:
                    self._failure = f"cannot set the unsent part of a result aside: {error}"
                    self._forget()

    def check(self) -> None:
        if self._failure:
            raise ResourceExhaustedError(self._failure)

    def _forget(self) -> None:
        raise NotImplementedError

    def _copy_rest(self) -> None:
        raise NotImplementedError


class Body(Unsent):
    """The bytes that follow a frame."""

    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__(sum([part.size for part in parts]))
        self._chunks = (chunk for part in parts for chunk in part.chunks())
        self._ready: deque[memoryview] = deque()

    def peek(self, limit: int) -> list[memoryview]:
        self.check()
        views: list[memoryview] = []
        limit = min(limit, self.remaining)
        while limit and len(views) < 512:  # A system call takes 1,024 buffers at most.
            if len(views) == len(self._ready):
                self._ready.append(next(self._chunks))
            views.append(self._ready[len(views)][:limit])
            limit -= len(views[-1])
        return views

    def consume(self, count: int) -> None:
        self.remaining -= count
        while count:
            view = self._ready.popleft()
            if len(view) > count:
                self._ready.appendleft(view[count:])
                return
            count -= len(view)

    def _forget(self) -> None:
        self._ready.clear()
        self._chunks.close()

    def _copy_rest(self) -> None:
        chunks = itertools.chain(self._ready, self._chunks)
        self._ready = deque(memoryview(bytes(chunk)) for chunk in chunks)


class Message:
    """`head` and `tail` are serialized Frames, which protobuf merges when they are joined.

    The head has all that is alike from call to call, so that a receiver can recognise it.
    """

    __slots__ = ("blocks", "body", "head", "inline", "more", "nbytes", "parts", "shipment", "tail")

    def __init__(
        self, head: bytes, inline: bytes = b"", parts: Sequence[Part] = (), nbytes: int = 0
    ) -> None:
        self.head = head
        self.tail = b""
        self.more = False  # It is an item of a stream.
        self.inline = inline
        self.parts = parts
        self.nbytes = nbytes  # Of all its tensors.
        # A link turns `parts` into these when it stages the message.
        self.body: Body | None = None
        self.blocks: Sequence[int] = ()
        self.shipment: Any = None  # The parts that go by CUDA IPC.

    def copy(self) -> "Message":
        """Of a message that has not been staged."""
        twin = Message(self.head, self.inline, self.parts, self.nbytes)
        twin.tail, twin.more = self.tail, self.more
        return twin

    def unsent(self) -> list[Unsent]:
        return [rest for rest in (self.body, self.shipment) if rest is not None and rest.remaining]


class Prepared:
    """A result that has been encoded before."""

    def message(self) -> Message:
        raise NotImplementedError

    def unpack(self) -> Any:
        """The value, for any other use."""
        raise NotImplementedError

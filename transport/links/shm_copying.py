"""The link of the shm lane to a peer with another user id, which could change what it has sent."""

import socket
from array import array
from collections import deque

from ..deadline import Deadline
from ..dtypes import UINT8, Array
from ..form import Form
from ..gpu.copies import assign
from ..head import Head
from ..limits import QUICK_COPY
from ..memory.block import BORROWED, ON_GPU
from ..placement import Placement
from ..view import View
from .link import BY_CUDA_IPC
from .session import Session
from .shm import ShmLink


def shm_link(sock: socket.socket, session: Session) -> ShmLink:
    return (ShmLink if session.same_user else CopyingLink)(sock, session)


class CopyingLink(ShmLink):
    """Nothing is built on the peer's memory.

    Its blocks pass for parts of the body, so they are copied to where those would go: to a pooled
    block that counts against the budget, or straight to the tensor that is to be filled.
    """

    def __init__(self, sock: socket.socket, session: Session) -> None:
        super().__init__(sock, session)
        self._sources: deque[int] = deque()  # For each of those parts its block, or 0.
        self._vaults: list[Array] = []  # One must stay mapped until its last part has been read.

    def is_light(self, head: Head, form: Form) -> bool:
        return head.nbytes <= QUICK_COPY and super().is_light(head, form)

    def _expect(self, blocks: "array[int]") -> None:
        for block in blocks:
            if block == BY_CUDA_IPC or block & ON_GPU:
                self._blocks.append(block)
            else:
                self._blocks.append(0)
                self._sources.append(block)

    def _stream_into(self, target: View, placement: Placement | None, deadline: Deadline) -> None:
        if self._sources and self._sources[0]:
            assign(target, View(self._next_source(target.array.nbytes), UINT8))
        else:
            super()._stream_into(target, placement, deadline)
            if self._sources:
                self._sources.popleft()
        if not self._sources:
            self._vaults.clear()

    def _next_source(self, size: int) -> Array:
        block = self._sources[0]
        self._learn_of(block)
        self._moved += size
        if block & BORROWED:
            self._vaults.append(self._borrowed.adopt(block, size, read_only=True))
            self._sources.popleft()
            return self._vaults[-1]
        shared = self._inbound.adopt(block, size, None)
        self._sources.popleft()
        self._taken += size
        return self._inbound.without_holes(shared)

    def _borrow(self, size: int, part: int, placement: Placement | None) -> Array:
        return self._borrow_from_gpu(size, part, placement)

    def discard(self) -> None:
        self._blocks += self._sources
        self._sources.clear()
        super().discard()
        self._vaults.clear()

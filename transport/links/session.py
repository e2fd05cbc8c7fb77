"""The shared memory of one client and one server, for all the sockets between them."""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ...protos import tensorwire_pb2 as pb
from .. import forks, usage
from ..errors import Error, InvalidArgumentError, UnavailableError
from ..gpu.ipc import Ipc
from ..memory.block import BORROWED, FIRST_LENT, ON_GPU, SEGMENT_SHIFT
from ..memory.borrowed import Borrowed
from ..memory.inbound import MAX_REPORTS, Inbound
from ..memory.lent import Lent
from ..memory.notices import Notices
from ..memory.outbound import Outbound
from ..memory.vault import Shares
from ..steward import STEWARD, TICK, Chore
from ..workers import WORKERS, shielded

# The steward serves all peers, so the notices of one get only this share of its time.
_SHARE_OF_TICK = 0.2 * TICK
_NOTICES_A_TURN = 16


def peer_credentials(sock: socket.socket) -> tuple[int, int]:
    """The process id and user id at the other end of a Unix socket."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def is_same_user(uid: int) -> bool:
    # Every user that this namespace cannot name shows as 65534, unless it names them all.
    return uid == os.geteuid() and (
        uid != 65534 or Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
    )


class Session(Chore):
    """It ends in two steps, so that a frame which has been sent can always still be read.

    Each side shuts its half of the control socket once it is closing and has no links left.
    It has closed the peer's GPU memory by then. The rest is given back when both are shut.
    """

    def __init__(
        self, control: socket.socket, uid: int, limit: int, on_closing: Callable[[], object]
    ) -> None:
        self.same_user = is_same_user(uid)
        self.notices = Notices(control)
        self.outbound = Outbound(self.notices, limit)
        self.inbound = Inbound(self.notices, self.same_user)
        self.lent = Lent(self.notices, limit)
        self.shares = Shares(self.notices)
        self.borrowed = Borrowed(self.notices, self.same_user)
        self.shares_in_place = False  # Until then, every report is for `outbound`.
        self.ipc = Ipc(self.notices)
        self.ended = threading.Event()
        self._on_closing: Callable[[], object] | None = on_closing
        self._sockets: set[socket.socket] = set()
        self._spent = self._tick_end = 0.0  # On its notices, in this tick.
        self._closing = self._shut = self._peer_shut = False
        STEWARD.watch(control, self._on_readable)

    def usage(self) -> dict[str, dict[str, int]]:
        return usage.summarize([self.outbound, self.lent, self.inbound, self.ipc.exports])

    def take_back(self, blocks: Sequence[int]) -> None:
        """Blocks that were staged, and never sent after all."""
        for block in blocks:
            if block & BORROWED:
                self.shares.withdraw(block)
        self.give_back(blocks)

    def give_back(self, reports: Iterable[int]) -> None:
        """Blocks that the peer has freed, or that were never sent after all."""
        if not self.shares_in_place:
            self.outbound.give_back(reports)
            return
        for report in reports:
            if report & BORROWED:
                self.shares.give_back(report)
            elif report & ON_GPU:
                self.ipc.exports.give_back(report)
            elif report >> SEGMENT_SHIFT >= FIRST_LENT:
                self.lent.give_back(report)
            else:
                self.outbound.give_back((report,))

    def take_reports(self, reports: Sequence[int]) -> None:
        """From the peer, whose false ones must not pile up until the next tick."""
        if len(reports) > MAX_REPORTS:
            raise InvalidArgumentError(f"{MAX_REPORTS} blocks may be reported at once, no more")
        self.give_back(reports)
        if len(self.outbound.reports) + len(self.lent.reports) > MAX_REPORTS:
            self.outbound.reap()
            self.lent.reap()

    def attach(self, sock: socket.socket) -> None:
        """Keep the session open for a link."""
        with forks.LOCK:
            if self._closing:
                raise UnavailableError("the session has ended")
            self._sockets.add(sock)

    def detach(self, sock: socket.socket) -> None:
        with forks.LOCK:
            self._sockets.discard(sock)
        if self._closing:
            STEWARD.soon(self._advance)

    def close(self) -> None:
        self._closing = True
        STEWARD.soon(self._advance)

    def read_notices(self) -> bool:
        return shielded(self.notices.read, self._handle)

    def _handle(self, notice: pb.Notice, fd: int | None) -> None:
        if notice.sealed_size and notice.dropped:
            self.borrowed.drop(notice.dropped)
        elif notice.sealed_size:
            self.borrowed.add(notice.added, fd, notice.sealed_size)
        elif notice.added:
            self.inbound.add(notice.added, fd)
        if notice.dropped and not notice.sealed_size:
            self.inbound.drop(notice.dropped)
        if freed := notice.freed[:]:
            self.take_reports(freed)
        if notice.HasField("gpu"):
            self.ipc.handle(notice.gpu)

    def _on_readable(self) -> None:
        if (now := time.monotonic()) > self._tick_end:
            self._spent, self._tick_end = 0.0, now + TICK
        start = time.thread_time()
        goes_on = self.notices.read(self._handle, _NOTICES_A_TURN)
        self._spent += time.thread_time() - start
        if not goes_on:
            STEWARD.unwatch(self.notices.sock)
            self._closing = self._peer_shut = True
            if self.notices.dismissed:
                self._cut_links()
            self._advance()
        elif self._spent > _SHARE_OF_TICK:
            STEWARD.unwatch(self.notices.sock)
            self.enlist()

    def tend(self, now: float) -> bool:
        """Listen again, after a rest."""
        if now < self._tick_end:
            return True
        STEWARD.watch(self.notices.sock, self._on_readable)
        return False

    def _cut_links(self) -> None:
        with forks.LOCK:
            sockets = list(self._sockets)
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _advance(self) -> None:
        """Runs on the steward's thread only."""
        on_closing, self._on_closing = self._on_closing, None
        if on_closing is not None:
            on_closing()
        if self._peer_shut:
            self.ipc.abandon_proofs()
        with forks.LOCK:
            if self._sockets or self.notices.sock.fileno() < 0:
                return
        if not self._shut:
            if not self.ipc.imports.close(self._advance):
                return
            self._shut = True
            self.outbound.close()
            self.borrowed.flush()
            self.notices.sock.shutdown(socket.SHUT_WR)
        if self._peer_shut:
            self.notices.close()
            WORKERS.start_or_run(self._end)

    def _end(self) -> None:
        for pool in (self.inbound, self.borrowed, self.lent, self.shares):
            pool.close()
        with contextlib.suppress(Error):  # CUDA has failed, and its memory is lost anyway.
            self.ipc.exports.close()
        self.ended.set()

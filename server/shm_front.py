"""The server's end of the shm lane."""

import contextlib
import os
import socket
import stat
import sys
from functools import partial
from pathlib import Path
from secrets import token_bytes, token_hex

from ..transport import forks
from ..transport.deadline import NEVER
from ..transport.errors import InvalidArgumentError, UnavailableError
from ..transport.links.session import Session, peer_credentials
from ..transport.links.shm_copying import shm_link
from ..transport.links.sockets import SocketLink
from ..transport.memory import memfd
from .service import Service
from .socket_front import SocketFront

_GOODBYE_SECONDS = 1.0


class ShmFront(SocketFront):
    """An abstract socket serves this network namespace, and a file in `folder` any other."""

    lane = "shm"

    def __init__(self, service: Service, folder: Path | None) -> None:
        super().__init__(service)
        self._sessions = service.sessions
        self._folder = folder
        self._file: Path | None = None

    def open(self) -> None:
        """Start to listen. If this fails, `drain` closes whatever it had opened."""
        name = f"tensorwire-{token_hex(8)}"
        try:
            if sys.platform != "linux":
                raise OSError("it needs Linux")
            os.close(memfd.create(0))
            self._bind(f"\0{name}")
        except OSError as error:
            self.offer.refusal = f"the server cannot share memory: {error}"
            return
        self.offer.socket_name = name
        if self._folder is not None:
            self._bind_file(self._folder.absolute() / name)

    def _bind(self, path: str) -> None:
        with contextlib.ExitStack() as cleanup:
            sock = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            sock.bind(path)
            self.listen(sock)
            cleanup.pop_all()

    def _bind_file(self, file: Path) -> None:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            _remove_dead_sockets(file.parent)
            # Under its own name only once it listens, or another server could take it for dead.
            self._file = draft = file.with_name(f".{file.name[1:]}")
            self._bind(str(draft))
            draft.chmod(0o666)  # The handshake decides who may call, and the folder who may try.
            self._file = draft.rename(file)
        except (OSError, ValueError) as error:  # The second is for a path with a NUL in it.
            raise InvalidArgumentError(f"cannot use socket_dir {file.parent}: {error}") from None
        self.offer.socket_dir = str(file.parent)

    def _admit(self, sock: socket.socket) -> tuple[SocketLink, str]:
        handshake = self.handshake(sock)
        key = handshake.answer(self.service.issuer)
        pid, uid = peer_credentials(sock)
        peer = f"unix:pid={pid},uid={uid}"
        if key:
            _, session = self._sessions.get(key, ("", None))
            if session is None:
                raise UnavailableError("the session has ended")
            handshake.welcome(key)
        else:
            key = token_bytes(16)
            ours, theirs = map(forks.own, socket.socketpair(type=socket.SOCK_SEQPACKET))
            with theirs:  # If it never reaches the client, closing it ends the session.
                limit, forget = self.service.budget.limit // 2, partial(self._sessions.pop, key)
                session = Session(ours, uid, limit, forget)
                session.borrowed.passes_on = session.same_user
                session.ipc.has_use_for_gpu = self.service.has_use_for_gpu
                self._sessions[key] = peer, session
                handshake.welcome(key)
                handshake.send_socket(theirs)
        return shm_link(sock, session), peer

    def drain(self) -> None:
        super().drain()
        if self._file is not None:
            with contextlib.suppress(OSError, ValueError):  # It may never have been made.
                self._file.unlink()

    def stop(self) -> None:
        super().stop()
        sessions = [session for _, session in list(self._sessions.values())]
        for session in sessions:
            session.close()
        deadline = NEVER.within(0 if self.service.calls else _GOODBYE_SECONDS)
        for session in sessions:
            session.ended.wait(deadline.remaining())


def _remove_dead_sockets(folder: Path) -> None:
    """A server that was killed leaves its socket file. Nothing listens there any more."""
    for file in folder.glob("tensorwire-*"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            try:
                sock.connect(str(file))
            except ConnectionRefusedError:
                if stat.S_ISSOCK(file.lstat().st_mode):
                    file.unlink()

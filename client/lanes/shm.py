"""The shm lane. Reaching the server's Unix socket is the proof of sharing a host."""

import os
import re
import socket
import sys

from ...transport import forks
from ...transport.deadline import Deadline
from ...transport.errors import UnavailableError, printable
from ...transport.limits import default_max_memory
from ...transport.links.handshake import SECONDS, Handshake, explained
from ...transport.links.link import Link
from ...transport.links.session import Session, peer_credentials
from ...transport.links.shm_copying import shm_link
from ...transport.shortage import no_socket
from ...transport.steward import STEWARD
from .lane import Lane, Setup
from .liveness import Liveness

_SOCKET_NAME = re.compile(r"tensorwire-[0-9a-f]{16}")
_GOODBYE_SECONDS = 0.25


class ShmLane(Lane):
    name = "shm"

    def __init__(self, setup: Setup, deadline: Deadline) -> None:
        super().__init__(setup, deadline)
        if sys.platform != "linux":
            raise UnavailableError("it needs Linux")
        offer = setup.offered(self.name)
        if not _SOCKET_NAME.fullmatch(offer.socket_name):
            raise UnavailableError("the server names a socket that is not tensorwire's")
        self._paths = [f"\0{offer.socket_name}"]
        if folder := setup.settings.socket_dir or offer.socket_dir:
            self._paths.append(os.path.join(folder, offer.socket_name))
        self._session_id = b""
        self._liveness = Liveness(setup)
        self._idle.append(self._keep(self._open(deadline)))

    def _open(self, deadline: Deadline) -> Link:
        sock = self._dial(deadline)
        try:
            with explained("the server's Unix socket", deadline):
                handshake = Handshake(sock, self.name, deadline)
                self._session_id = handshake.dial(self.setup.offer, self._session_id)
                if self.session is None:
                    uid, limit = peer_credentials(sock)[1], default_max_memory() // 2
                    self.session = Session(handshake.recv_socket(), uid, limit, self.retire)
            return self._liveness.watch(shm_link(sock, self.session))
        except BaseException:
            sock.close()
            raise

    def _dial(self, deadline: Deadline) -> socket.socket:
        patience = min(SECONDS, max(deadline.check(), 1.0))
        for path in self._paths:
            try:
                sock = forks.own(socket.socket(socket.AF_UNIX))
            except OSError as error:
                raise no_socket(error) from None
            try:
                sock.settimeout(patience)
                sock.connect(path)
            except (OSError, ValueError) as error:
                sock.close()
                cause = str(error)
            else:
                sock.setblocking(False)
                return sock
        if len(self._paths) > 1:
            raise UnavailableError(
                f"cannot reach {printable(path)} ({cause}): if the server is on this host, mount "
                "its socket_dir there, or give the client's path to it as socket_dir"
            )
        raise UnavailableError(
            "the server's Unix socket is out of reach: it is on another host, or in another "
            "network namespace (then share a folder and set socket_dir)"
        )

    def why_no_cuda_ipc(self, deadline: Deadline) -> str:
        return "there is no session" if self.session is None else self.session.ipc.explain(deadline)

    def _end(self) -> None:
        if self.session is not None:
            self.session.close()

    def close(self) -> None:
        super().close()
        if self.session is not None and not self.busy and not STEWARD.is_current():
            self.session.ended.wait(_GOODBYE_SECONDS)

"""Connecting one step at a time, so that a failure shows where it lies."""

import contextlib
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from ..transport.address import Address
from ..transport.deadline import CURRENT, NEVER
from ..transport.errors import (
    DeadlineExceededError,
    Error,
    UnauthenticatedError,
    UnavailableError,
)
from ..transport.workers import WORKERS
from .client import Client, connect
from .patience import patiently
from .probe_health import check_health
from .settings import ConnectOptions, Settings

# The HTTP/2 preface with empty settings. A server answers with a frame of its own settings.
_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


@dataclass
class Step:
    name: str
    status: str = "skipped"  # Or "ok", or "failed".
    detail: str = ""
    seconds: float | None = None


def connect_within(address: str, options: ConnectOptions, timeout: float) -> Client:
    outer = CURRENT.set(NEVER.within(timeout))
    try:
        return connect(address, **options | {"wait": None})
    except DeadlineExceededError:
        raise UnavailableError(f"no answer came in {timeout:g} s") from None
    finally:
        CURRENT.reset(outer)


class Approach:
    """The way to one server. Each step may take `timeout`, and the first that fails is the last."""

    def __init__(self, address: str, options: ConnectOptions, timeout: float) -> None:
        self.address = Address.parse(address)
        self.steps: list[Step] = []
        self._options, self._timeout = options, timeout
        # The health check is sent no token, so the question of sending one comes last.
        self._settings = Settings.of(address, {"tls": options.get("tls")})
        self._hosts: list[str] = []

    def connect(self) -> Client:
        """Fills in `steps`, also if it raises."""
        return patiently(self._attempt, self._options.get("wait"))

    def _attempt(self) -> Client:
        actions: dict[str, Callable[[], str]] = {
            "name lookup": self._look_up,
            "connection": self._reach,
            "TLS": self._secure,
            "readiness": self._ask_health,
            "authentication": self._authenticate,
        }
        self.steps = [Step(name) for name in actions]
        for step in self.steps:
            start = perf_counter()
            try:
                step.status, step.detail = "ok", actions[step.name]()
            except Error as error:
                step.status, step.detail = "failed", str(error)
                raise
            finally:
                step.seconds = perf_counter() - start
        return self._client

    def _look_up(self) -> str:
        try:
            self._hosts = NEVER.within(self._timeout).wait(WORKERS.submit(self.address.resolve))
        except DeadlineExceededError:
            raise UnavailableError(f"DNS gave no answer in {self._timeout:g} s") from None
        return ", ".join(self._hosts)

    def _dial(self, host: str) -> socket.socket:
        return socket.create_connection((host, self.address.port), self._timeout / len(self._hosts))

    def _reach(self) -> str:
        for host in self._hosts:
            try:
                self._dial(host).close()
            except ConnectionRefusedError:
                cause = "nothing listens there. Is the server running, on this host and port?"
            except TimeoutError:
                cause = "no answer. Is the host up, and does its firewall let the port through?"
            except OSError as error:
                cause = error.strerror or str(error)
            else:
                self._hosts = [host]
                return str(Address(host, self.address.port))
        raise UnavailableError(f"cannot connect to {self.address}: {cause}")

    def _greet(self, context: ssl.SSLContext | None) -> tuple[bytes, str | None]:
        """The first bytes of the server's answer to HTTP/2, and the version of TLS."""
        tls = self._settings.tls
        with contextlib.ExitStack() as stack:
            sock, version = stack.enter_context(self._dial(self._hosts[0])), None
            if context is not None:
                context.minimum_version = ssl.TLSVersion.TLSv1_2  # As gRPC allows.
                context.set_alpn_protocols(["h2"])
                name = (tls and tls.server_name) or self.address.host
                sock = stack.enter_context(context.wrap_socket(sock, server_hostname=name))
                version = sock.version()
            try:
                sock.sendall(_HELLO)
                return sock.recv(9), version
            except (ConnectionError, ssl.SSLError):
                return b"", version

    def _secure(self) -> str:
        tls = self._settings.tls
        try:
            answer, version = self._greet(tls.context(server=False) if tls else None)
        except ssl.SSLCertVerificationError as error:
            raise UnauthenticatedError(
                f"the server's certificate is refused: {error.verify_message.rstrip('.')}. "
                "Check --tls-ca for who signed it, and --tls-name for the name in it"
            ) from None
        except TimeoutError:
            raise UnavailableError(
                f"{self.address} takes connections but stays silent: the server is frozen, "
                "or this is not its gRPC port"
            ) from None
        except OSError as error:
            if self._speaks(None):
                raise UnauthenticatedError("the server has no TLS: leave out --tls") from None
            raise UnauthenticatedError(f"the TLS handshake failed: {error}") from None
        if answer[3:4] == b"\4":
            return f"{version}, certificate verified" if version else "not used"
        if tls is not None and not answer:
            raise UnauthenticatedError(
                "the server hung up after the handshake: it wants a client certificate that it "
                "trusts (--tls-cert and --tls-key)"
            )
        if tls is None and self._speaks(ssl.create_default_context()):
            raise UnauthenticatedError("the server uses TLS: pass --tls, or --tls-ca FILE")
        raise UnavailableError(
            f"{self.address} does not speak gRPC: is it a metrics port, a data port, "
            "or a proxy without HTTP/2?"
        )

    def _speaks(self, context: ssl.SSLContext | None) -> bool:
        """Whether the server would have answered with TLS, or without it."""
        try:
            answer, version = self._greet(context)
        except OSError as error:
            return isinstance(error, ssl.SSLCertVerificationError)
        return version is not None or answer[3:4] == b"\4"

    def _ask_health(self) -> str:
        try:
            check_health(self._settings, self._timeout)
        except UnavailableError:
            raise
        except Error:  # A proxy may route only the server's own service.
            return "unknown: the health service is out of reach"
        return "ready"

    def _authenticate(self) -> str:
        has_token = self._options.get("token") is not None
        try:
            self._client = connect_within(str(self.address), self._options, self._timeout)
        except UnauthenticatedError:
            fault = "refused the token" if has_token else "wants a token"
            raise UnauthenticatedError(
                f"the server {fault}: put its token in TENSORWIRE_TOKEN, or pass --token-file"
            ) from None
        return "accepted, with a token" if has_token else "no token needed"

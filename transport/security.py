"""Certificates and tokens."""

import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from .errors import InvalidArgumentError

File = str | os.PathLike[str] | None


@dataclass(frozen=True)
class TLS:
    """Paths of PEM files.

    A server needs `cert` and `key`. With `ca` it also demands a certificate from every client.
    A client checks the server against `ca`, or else the system's authorities, under the name
    that it dialled or else `server_name`. It shows `cert` and `key` if it has them.
    """

    cert: File = None
    key: File = None
    ca: File = None
    server_name: str | None = None

    def context(self, server: bool) -> ssl.SSLContext:
        """For the tcp lane. Making it also checks every file."""
        if (self.cert is None) != (self.key is None) or (server and self.cert is None):
            raise InvalidArgumentError("TLS needs cert and key together, and a server needs both")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        files = ", ".join(str(file) for file in (self.cert, self.key, self.ca) if file is not None)
        if "-----BEGIN" in files:
            raise InvalidArgumentError("TLS takes the paths of PEM files, not their contents")
        try:
            if self.cert is not None:
                context.load_cert_chain(self.cert, self.key, password="")  # Never prompt.
            if self.ca is not None:
                context.load_verify_locations(self.ca)
                context.verify_mode = ssl.CERT_REQUIRED
            elif not server:
                context.load_default_certs()
        except OSError as error:
            raise InvalidArgumentError(
                f"cannot load {files} as PEM, with a key that fits and has no password: {error}"
            ) from None
        if server:
            context.num_tickets = 0  # They would make an idle socket readable.
        return context

    def server_credentials(self) -> grpc.ServerCredentials:
        pair = _read(self.key), _read(self.cert)
        return grpc.ssl_server_credentials([pair], _read(self.ca), self.ca is not None)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.cert))


def _read(file: File) -> Any:
    try:
        return None if file is None else Path(file).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read a TLS file: {error}") from None


def bearer(token: str) -> str:
    """The value of the authorization header. No message may ever show the token."""
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,4096}", token):
        raise InvalidArgumentError(
            "a token must be 1 to 4,096 ASCII characters, with no space or line break"
        )
    return f"Bearer {token}"

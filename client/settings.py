"""What a client was told to connect to. Enough to connect again, in any process."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

from ..transport.address import Address
from ..transport.device import DeviceLike
from ..transport.errors import InvalidArgumentError
from ..transport.security import TLS, bearer

Addresses = str | Iterable[str]


class ConnectOptions(TypedDict, total=False):
    lane: str
    """ "auto" takes the fastest that works. A lane that is named fails if it cannot be had."""
    framework: str | None
    device: DeviceLike | None
    token: str | None
    tls: TLS | None
    insecure: bool
    """Allows a token to leave the host without TLS."""
    wait: float | None
    """Seconds to wait for a server that is still starting."""
    socket_dir: str | os.PathLike[str] | None
    """Where this process sees the server's socket_dir, if the path differs."""


@dataclass(frozen=True)
class Settings:
    address: Address
    lane: str = "auto"
    socket_dir: str = ""
    tls: TLS | None = None
    authorization: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, text: str, options: ConnectOptions) -> "Settings":
        address, tls, token = Address.parse(text), options.get("tls"), options.get("token")
        if tls is not None:
            if not isinstance(tls, TLS):
                raise InvalidArgumentError("tls must be a tensorwire.TLS")
            tls.context(server=False)
        elif token is not None and not options.get("insecure") and not address.is_loopback():
            raise InvalidArgumentError(
                f"the token would go to {address} unencrypted: pass tls=, or insecure=True"
            )
        folder = os.fspath(options.get("socket_dir") or "")
        authorization = None if token is None else bearer(token)
        return cls(address, options.get("lane", "auto"), folder, tls, authorization)

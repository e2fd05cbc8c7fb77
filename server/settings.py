"""A server's settings, checked."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from ..transport.address import Address
from ..transport.encode import encode
from ..transport.errors import InvalidArgumentError
from ..transport.keywords import check_keywords
from ..transport.limits import default_max_memory, parse_size
from ..transport.security import TLS, bearer
from .store import Store


class ServerOptions(TypedDict, total=False):
    token: str | None
    """What every client must show, on every lane."""
    tls: TLS | None
    insecure: bool
    """Allows an address beyond loopback without TLS."""
    socket_dir: str | os.PathLike[str] | None
    """A folder through which other network namespaces reach the shm lane."""
    data_port: int | None
    """The port of the tcp lane. The default, 0, picks one. None offers no such lane."""
    metrics_port: int | None
    """Serves Prometheus metrics over HTTP, on the same host."""
    max_memory: int | str | None
    """Bounds the received bytes that are alive at one time."""
    store: Store | None
    info: Mapping[str, Any] | None
    """Shown by `describe`."""


class Settings:
    def __init__(self, address: str, options: ServerOptions) -> None:
        check_keywords(options, ServerOptions)
        self.address = Address.parse(address)
        self.tls, self.store = options.get("tls"), options.get("store")
        if not isinstance(self.tls, TLS | None) or not isinstance(self.store, Store | None):
            raise InvalidArgumentError("tls must be a tensorwire.TLS, and store a tensorwire.Store")
        if self.tls is None and not options.get("insecure") and not self.address.is_loopback():
            raise InvalidArgumentError(
                f"{self.address} is beyond loopback, where anyone could read its traffic: "
                "pass tls=, or insecure=True if that is what you want"
            )
        self.tls_context = None if self.tls is None else self.tls.context(server=True)
        token, folder = options.get("token"), options.get("socket_dir")
        self.authorization = None if token is None else bearer(token)
        self.socket_dir = None if folder is None else Path(folder)
        self.data_address = self._with_port(options.get("data_port", 0))
        self.metrics_address = self._with_port(options.get("metrics_port"))
        limit = options.get("max_memory")
        self.max_memory = default_max_memory() if limit is None else parse_size(limit)
        self.info = options.get("info") or {}
        encode(("info",), self.info)

    def _with_port(self, port: int | None) -> Address | None:
        return None if port is None else Address.parse(str(Address(self.address.host, port)))

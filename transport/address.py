"""Addresses, as people type them."""

import ipaddress
import re
import socket
from typing import NamedTuple

from .errors import InvalidArgumentError, UnavailableError

DEFAULT = "127.0.0.1:7878"
_FORM = re.compile(
    r"(?:grpc://)?(?:\[(?P<v6>[\da-f:.]+(?:%\w+)?)\]|(?P<name>[\w.-]*))(?::(?P<port>\d{1,5}))?/?",
    re.ASCII | re.IGNORECASE,
)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _FORM.fullmatch(text.strip()) if isinstance(text, str) and text.strip() else None
        if not match or int(match["port"] or 0) > 65535:
            raise InvalidArgumentError(
                f"{text!r} is not an address: write 'host:7878', ':7878' or '[::1]:7878'"
            )
        return cls(match["v6"] or match["name"] or "127.0.0.1", int(match["port"] or 7878))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolve(self) -> list[str]:
        """The numeric hosts that the name stands for."""
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise UnavailableError(f"cannot look up {self.host!r}: {error}") from None
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    def numeric(self) -> str:
        """The one host to listen on: IPv4, if the name has both."""
        return min(self.resolve(), key=lambda host: ":" in host)

    def is_loopback(self) -> bool:
        return all(ipaddress.ip_address(host).is_loopback for host in self.resolve())

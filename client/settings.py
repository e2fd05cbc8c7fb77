"""What a client was told to connect to. Enough to connect again, in any process."""

from dataclasses import dataclass

from ..transport.address import Address


@dataclass(frozen=True)
class Settings:
    address: Address
    lane: str = "auto"
    socket_dir: str = ""

"""The servers that a client's addresses stand for."""

import dataclasses
import ipaddress
from collections.abc import Sequence

from ..transport.address import Address
from ..transport.errors import UnavailableError
from .settings import Settings


class Names:
    """A name stands for replicas from the first time that it has several addresses.

    Until then it is one server, and is dialled by name.
    """

    def __init__(self, given: Sequence[Settings]) -> None:
        self._found = {settings: [settings] for settings in given}
        self.can_change = any(_is_name(settings.address.host) for settings in given)
        self.several = len(given) > 1

    def servers(self) -> list[Settings]:
        return [server for servers in self._found.values() for server in servers]

    def look_up(self) -> None:
        """It waits for DNS. A name that gets no answer keeps its addresses."""
        for given, before in list(self._found.items()):
            if not _is_name(given.address.host):
                continue
            try:
                hosts = given.address.resolve()
            except UnavailableError:
                continue
            # A server may have an address of each family, so only one family can count them.
            hosts = [host for host in hosts if ":" not in host] or hosts
            if len(hosts) > 1 or before != [given]:
                self.several = True
                self._found[given] = [_at(given, host) for host in hosts]


def _is_name(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


def _at(given: Settings, host: str) -> Settings:
    """One replica behind a name. Its certificate must still be for that name."""
    tls = given.tls
    if tls is not None:
        tls = dataclasses.replace(tls, server_name=tls.server_name or given.address.host)
    return dataclasses.replace(given, address=Address(host, given.address.port), tls=tls)

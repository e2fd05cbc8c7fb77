"""A worker's place among the processes that share one address."""

from dataclasses import dataclass

from ..protos import tensorwire_pb2 as pb
from ..transport.address import Address


@dataclass(frozen=True)
class Seat:
    """The kernel deals connections to the shared `port`, and a client's calls would all follow
    its one connection. So each worker also has one of `ports` to itself, and clients hear of all.
    """

    index: int
    port: int
    ports: tuple[int, ...]

    def own_address(self, shared: Address) -> Address:
        return Address(shared.host, self.ports[self.index])

    def shift(self, first: Address | None) -> Address | None:
        """Workers take consecutive ports from one that is fixed."""
        if first is None or not first.port:
            return first
        return Address.parse(str(Address(first.host, first.port + self.index)))

    def offer(self) -> pb.LaneOffer:
        return pb.LaneOffer(lane="workers", port=self.ports[self.index], workers=self.ports)

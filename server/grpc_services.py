"""The gRPC services that every server answers, beside health and reflection."""

from collections.abc import Callable

from ..protos import tensorwire_pb2 as pb
from ..transport.links.grpc import SERVICE
from .grpc_front import GrpcFront
from .grpc_port import GrpcPort
from .service import Service


def add_services(
    port: GrpcPort, service: Service, offers: Callable[[], list[pb.LaneOffer]]
) -> None:
    port.add(SERVICE, GrpcFront(service, offers).handlers)

"""The gRPC services that every server answers, beside health and reflection."""

from collections.abc import Callable

from ..protos import tensorwire_pb2 as pb
from ..transport import inference_wire
from ..transport.links.grpc import SERVICE
from .grpc_front import GrpcFront
from .grpc_port import GrpcPort
from .inference_front import InferenceFront
from .service import Service


def add_services(
    port: GrpcPort, service: Service, offers: Callable[[], list[pb.LaneOffer]]
) -> None:
    port.add(SERVICE, GrpcFront(service, offers).handlers)
    port.add(inference_wire.SERVICE, InferenceFront(service).handlers, listed=False)

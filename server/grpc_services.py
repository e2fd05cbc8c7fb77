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
    front = GrpcFront(service, offers)
    port.add(SERVICE, front.handlers)
    port.add_to_core(f"/{SERVICE}/Invoke", front.invoke)
    models = InferenceFront(service)
    port.add(inference_wire.SERVICE, models.handlers, listed=False)
    port.add_to_core(f"/{inference_wire.SERVICE}/ModelInfer", models.infer)

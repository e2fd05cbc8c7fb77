"""Asking the standard gRPC health service, which needs no token and no lane."""

from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckResponse

from ..transport.deadline import NEVER
from ..transport.errors import DeadlineExceededError, UnavailableError
from .channel import DirectChannel, ask
from .settings import Settings


def check_health(settings: Settings, timeout: float) -> None:
    """Raises UnavailableError unless the server is ready."""
    channel = DirectChannel(settings)
    try:
        reply = ask(channel, "/grpc.health.v1.Health/Check", b"", NEVER.within(timeout))
        status = HealthCheckResponse.FromString(reply).status
    except DecodeError:
        raise UnavailableError(f"the answer of {settings.address} does not parse") from None
    except DeadlineExceededError:
        raise UnavailableError(f"{settings.address} gave no answer in {timeout:g} s") from None
    except UnavailableError as error:
        raise UnavailableError(f"cannot connect to {settings.address}: {error}") from None
    finally:
        channel.close()
    if status != HealthCheckResponse.SERVING:
        raise UnavailableError(f"{settings.address} says that it is not ready")

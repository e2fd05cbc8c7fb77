"""Asking the standard gRPC health service, which needs no token and no lane."""

import time
from collections.abc import Callable
from typing import TypeVar

from grpc_health.v1.health_pb2 import HealthCheckResponse

from ..transport.deadline import NEVER
from ..transport.errors import DeadlineExceededError, UnavailableError
from .channel import DirectChannel
from .settings import Settings

T = TypeVar("T")


def check_health(settings: Settings, timeout: float) -> None:
    """Raises UnavailableError unless the server is ready."""
    channel = DirectChannel(settings)
    try:
        reply = channel.open("/grpc.health.v1.Health/Check", b"", timeout).recv()
    except DeadlineExceededError:
        raise UnavailableError(f"{settings.address} gave no answer in {timeout:g} s") from None
    except UnavailableError as error:
        raise UnavailableError(f"cannot connect to {settings.address}: {error}") from None
    finally:
        channel.close()
    if HealthCheckResponse.FromString(reply or b"").status != HealthCheckResponse.SERVING:
        raise UnavailableError(f"{settings.address} says that it is not ready")


def patiently(attempt: Callable[[], T], wait: float | None) -> T:
    """Tries again while the server is unavailable, for up to `wait` seconds."""
    patience = NEVER.within(wait or 0)
    while True:
        try:
            return attempt()
        except UnavailableError:
            if patience.is_over():
                raise
        time.sleep(0.1)

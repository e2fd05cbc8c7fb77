"""Move tensors between processes: gRPC anywhere, and shared memory by itself on one host."""

from .client.client import Client, connect
from .server.context import Context
from .server.server import Server
from .transport.device import Device
from .transport.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    RemoteError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)
from .transport.tensor import Tensor
from .transport.version import VERSION

__version__ = VERSION
__all__ = [
    "CancelledError",
    "Client",
    "Context",
    "DeadlineExceededError",
    "Device",
    "Error",
    "InvalidArgumentError",
    "NotFoundError",
    "RemoteError",
    "ResourceExhaustedError",
    "Server",
    "Tensor",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "connect",
]

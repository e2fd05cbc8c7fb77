"""The public names of the package."""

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

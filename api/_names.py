"""The public names of the package."""

import tensorwire.aio as aio

from .client.client import Client, connect
from .client.streams import Duplex, Results
from .server.context import Context
from .server.server import Server
from .server.stream import Stream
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
from .transport.security import TLS
from .transport.tensor import Tensor

__all__ = [
    "TLS",
    "CancelledError",
    "Client",
    "Context",
    "DeadlineExceededError",
    "Device",
    "Duplex",
    "Error",
    "InvalidArgumentError",
    "NotFoundError",
    "RemoteError",
    "ResourceExhaustedError",
    "Results",
    "Server",
    "Stream",
    "Tensor",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "aio",
    "connect",
]

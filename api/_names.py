"""The public names of the package."""

import tensorwire.aio as aio

from .client.client import Client, connect
from .client.push import send
from .client.streams import Duplex, Results
from .server.context import Context
from .server.server import Server
from .server.slots import Slot
from .server.store import Store
from .server.stream import Stream
from .transport.builtin import Change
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
from .transport.live import LiveTensor, live_tensors, memory_stats, track_tensors
from .transport.loan import Loan
from .transport.security import TLS
from .transport.tensor import Tensor

__all__ = [
    "TLS",
    "CancelledError",
    "Change",
    "Client",
    "Context",
    "DeadlineExceededError",
    "Device",
    "Duplex",
    "Error",
    "InvalidArgumentError",
    "LiveTensor",
    "Loan",
    "NotFoundError",
    "RemoteError",
    "ResourceExhaustedError",
    "Results",
    "Server",
    "Slot",
    "Store",
    "Stream",
    "Tensor",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "aio",
    "connect",
    "live_tensors",
    "memory_stats",
    "send",
    "track_tensors",
]

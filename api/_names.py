"""The public names, but for those of the server."""

from .client.client import Client, connect
from .client.streams import Duplex, Results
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
    "Tensor",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "connect",
    "live_tensors",
    "memory_stats",
    "track_tensors",
]

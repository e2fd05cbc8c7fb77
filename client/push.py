"""Filling a slot that a receiver has prepared."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

from google.protobuf.message import DecodeError

from ..protos import tensorwire_pb2 as pb
from ..transport import builtin
from ..transport.errors import InvalidArgumentError
from ..transport.finalizers import when_gone
from ..transport.form import Form
from ..transport.loan import Loan
from ..transport.steward import STEWARD
from ..transport.tensor import view_of
from .aio_streams import off_loop
from .base import client_arguments
from .call import DUPLEX, Call
from .endpoint import Endpoint
from .settings import ConnectOptions, Settings
from .store import feed


class _Connection:
    def __init__(self, settings: Settings) -> None:
        self.route = Endpoint(settings)  # A slot is in one process, so replicas are no use.
        when_gone(self, STEWARD.soon, self.route.close)


# A new connection would have to fault in new pages for every tensor.
_connection = functools.lru_cache(8)(_Connection)


def _prepare(
    tensor: Any, descriptor: bytes, timeout: float | None, options: ConnectOptions
) -> tuple[Call, Callable[[], object]]:
    try:
        slot = pb.SlotDescriptor.FromString(descriptor)
    except (DecodeError, TypeError):
        slot = pb.SlotDescriptor()
    if not slot.address or not slot.secret:
        raise InvalidArgumentError("this is not the descriptor of a slot")
    view = tensor.peek().view if isinstance(tensor, Loan) else view_of(tensor)
    inputs = {"secret": slot.secret, "shape": view.array.shape, "dtype": view.dtype.name}
    (settings,), *_ = client_arguments(slot.address, options)
    connection = _connection(settings)
    call = Call(connection.route, Form(), DUPLEX, builtin.FILL, inputs, {"timeout": timeout})
    call.owner = connection
    return call, functools.partial(feed, call, [call.encode_item(tensor)])


def send(
    tensor: Any, descriptor: bytes, timeout: float | None = None, **options: Unpack[ConnectOptions]
) -> None:
    """Fill the slot with this descriptor. `options` are those of `connect`, such as a token."""
    _prepare(tensor, descriptor, timeout, options)[1]()


async def send_async(
    tensor: Any, descriptor: bytes, timeout: float | None = None, **options: Unpack[ConnectOptions]
) -> None:
    """Fill the slot with this descriptor. `options` are those of `connect`, such as a token."""
    await off_loop(*_prepare(tensor, descriptor, timeout, options))

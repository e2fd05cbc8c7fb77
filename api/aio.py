"""The client for asyncio: the same methods and arguments, awaited."""

from .client.aio import Client, connect
from .client.aio_streams import AsyncDuplex, AsyncResults
from .client.push import send_async as send

__all__ = ["AsyncDuplex", "AsyncResults", "Client", "connect", "send"]

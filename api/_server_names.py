"""The public names of the server, and `send`, which fills its slots."""

from .client.push import send
from .server.context import Context
from .server.server import Server
from .server.slots import Slot
from .server.store import Store
from .server.stream import Stream

__all__ = ["Context", "Server", "Slot", "Store", "Stream", "send"]

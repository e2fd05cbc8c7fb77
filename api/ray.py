"""Ray: replicas of a server as actors, and tensorwire as a transport between actors."""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError("tensorwire.ray needs Ray: install the extra ray", name="ray")

from ._ray_replicas import Replicas, serve
from ._ray_transport import register_transport

__all__ = ["Replicas", "register_transport", "serve"]

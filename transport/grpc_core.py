"""grpcio's binding of gRPC's core, on which its own public classes are built.

It is not a public interface. A call with one request uses it directly on both sides, because the
public classes make a streaming RPC wait for hand-offs between threads that it does not need.
"""

import gc
import importlib
import threading
from operator import attrgetter
from typing import Any

CORE: Any = importlib.import_module("grpc._cython.cygrpc")


class _Condition(threading.Condition):
    """Entering and leaving it runs no Python frame."""

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


def survive_signals(channel: Any) -> None:
    """Keep Ctrl-C from leaving a channel locked against all other threads.

    The binding holds a Condition while it works. A signal that comes meanwhile is raised in the
    next Python frame, which would be that of `__exit__`.
    """
    for held in gc.get_referents(*gc.get_referents(channel._channel)):
        if type(held) is threading.Condition:
            held.__class__ = _Condition

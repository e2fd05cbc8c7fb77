"""Move tensors between processes: gRPC anywhere, and shared memory by itself on one host."""

import importlib
from typing import TYPE_CHECKING

from .transport.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from . import aio as aio
    from . import ray as ray
    from ._names import *  # noqa: F403
    from ._server_names import *  # noqa: F403
else:
    # Names load on first use: `tensorwire --help` needs no grpc or NumPy, and a client no server.
    _GROUPS = "._names", "._server_names"

    def __getattr__(name: str) -> object:
        if name in ("aio", "ray"):
            return importlib.import_module(f".{name}", __name__)
        groups = (importlib.import_module(group, __name__) for group in _GROUPS)
        if name == "__all__":  # Without "ray", which imports Ray.
            return ["aio", *(key for group in groups for key in group.__all__)]
        for group in () if name.startswith("_") else groups:
            if name in group.__all__:
                return globals().setdefault(name, getattr(group, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})

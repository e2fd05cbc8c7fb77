"""Move tensors between processes: gRPC anywhere, and shared memory by itself on one host."""

import importlib
from typing import TYPE_CHECKING

from .transport.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from . import ray as ray
    from ._names import *  # noqa: F403
else:
    # The names load on first use, so that `tensorwire --help` imports neither grpc nor NumPy.
    def __getattr__(name: str) -> object:
        if name == "ray":  # It imports Ray, so it is in no list of names.
            return importlib.import_module(".ray", __name__)
        if not name.startswith("_") or name == "__all__":
            names = importlib.import_module("._names", __name__)
            globals().update({key: getattr(names, key) for key in ("__all__", *names.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})

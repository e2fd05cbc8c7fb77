"""grpcio's binding of gRPC's core, on which its own public classes are built.

It is not a public interface. A call with one request uses it directly on both sides, because the
public classes make a streaming RPC wait for hand-offs between threads that it does not need.
"""

import importlib
from typing import Any

CORE: Any = importlib.import_module("grpc._cython.cygrpc")

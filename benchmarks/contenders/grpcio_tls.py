"""Plain grpcio with TLS."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import grpc

from ..certificates import make_certificates
from ..workloads import Workload
from . import Call
from . import grpcio as plain


@contextmanager
def serve(workload: Workload) -> Iterator[str]:
    """Yields the address, a space, and the path of the authority's certificate."""
    cert, key, ca = make_certificates()
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
    with plain.serve(workload, credentials) as address:
        yield f"{address} {ca}"


def connect(address: str, workload: Workload) -> AbstractContextManager[Call]:
    address, _, ca = address.partition(" ")
    return plain.connect(address, workload, grpc.ssl_channel_credentials(Path(ca).read_bytes()))

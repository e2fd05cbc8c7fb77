"""tensorwire with TLS, under a certificate made for the run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import tensorwire as tw

from ..certificates import make_certificates
from ..workloads import Workload
from . import Call
from . import tensorwire as plain


@contextmanager
def serve(workload: Workload, lane: str) -> Iterator[str]:
    """Yields the address, a space, and the path of the authority's certificate."""
    cert, key, ca = make_certificates()
    with plain.serve(workload, lane, tw.TLS(cert, key)) as address:
        yield f"{address} {ca}"


def connect(address: str, workload: Workload, lane: str) -> AbstractContextManager[Call]:
    address, _, ca = address.partition(" ")
    return plain.connect(address, workload, lane, tw.TLS(ca=ca))

"""tensorwire with TLS, under a certificate made for the run."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import tensorwire as tw
import trustme

from ..workloads import Workload
from . import Call
from . import tensorwire as plain


@contextmanager
def serve(workload: Workload, lane: str) -> Iterator[str]:
    """Yields the address, a space, and the path of the authority's certificate."""
    cert, key, ca = (Path(tempfile.gettempdir(), f"{name}.pem") for name in ("cert", "key", "ca"))
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    authority.cert_pem.write_to_path(ca)
    with plain.serve(workload, lane, tw.TLS(cert, key)) as address:
        yield f"{address} {ca}"


def connect(address: str, workload: Workload, lane: str) -> AbstractContextManager[Call]:
    address, _, ca = address.partition(" ")
    return plain.connect(address, workload, lane, tw.TLS(ca=ca))

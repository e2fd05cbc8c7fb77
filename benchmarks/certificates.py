"""A certificate for loopback, made for the run."""

import tempfile
from pathlib import Path

import trustme


def make_certificates() -> tuple[Path, Path, Path]:
    """The files of the certificate, its key, and its authority's certificate."""
    cert, key, ca = (Path(tempfile.gettempdir(), f"{name}.pem") for name in ("cert", "key", "ca"))
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    authority.cert_pem.write_to_path(ca)
    return cert, key, ca

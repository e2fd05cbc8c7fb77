"""Each server process listens twice: in the clear, and with TLS that checks both sides."""

from pathlib import Path

import tensorwire as tw
import trustme

SECURITIES = ("plain", "tls")


def issue(folder, host):
    authority = trustme.CA()
    issued, files = authority.issue_cert(host), tls_of(folder, "tls")
    issued.cert_chain_pems[0].write_to_path(files.cert)
    issued.private_key_pem.write_to_path(files.key)
    authority.cert_pem.write_to_path(files.ca)


def tls_of(folder, security):
    """The `tls` option of a server and of its clients."""
    files = (Path(folder, f"{name}.pem") for name in ("cert", "key", "ca"))
    return tw.TLS(*files) if security == "tls" else None

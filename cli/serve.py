"""`tensorwire serve`: a user's server, or a store."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

import tensorwire as tw

from .exits import Exit, Failure, unwind_on_sigterm
from .options import (
    TlsCert,
    TlsKey,
    TokenFile,
    argument,
    flag,
    option,
    path_option,
    read_token,
)
from .terminal import say


def serve(
    target: Annotated[
        str | None, argument("MODULE:NAME", "A tensorwire.Server: app:server, or app.py.")
    ] = None,
    address: Annotated[str | None, option("ADDRESS", "Listen here, such as 0.0.0.0:7878.")] = None,
    store: Annotated[str | None, option("SIZE", "Hold a store of this size.")] = None,
    keep: Annotated[int | None, option("N", "Versions to keep of each key.", min=1)] = None,
    max_memory: Annotated[str | None, option("SIZE", "Bound the received bytes.")] = None,
    socket_dir: Annotated[
        Path | None, path_option("FOLDER", "Offer shm to other containers through this.")
    ] = None,
    data_port: Annotated[int | None, option("PORT", "The port of the tcp lane.")] = None,
    no_data_port: Annotated[bool, flag("--no-data-port", "Offer no tcp lane.")] = False,
    metrics_port: Annotated[int | None, option("PORT", "Serve Prometheus metrics.")] = None,
    grace: Annotated[
        float, option("SECONDS", "For calls to end after SIGTERM. The default is 25.", min=0)
    ] = 25.0,
    token_file: TokenFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: Annotated[
        Path | None, path_option("FILE", "Demand client certificates from this authority.")
    ] = None,
    insecure: Annotated[bool, flag("--insecure", "Listen beyond loopback without TLS.")] = False,
) -> None:
    """Run your server, or else a store.

    A flag overrides that one setting of your server.
    """
    if no_data_port and data_port is not None:
        raise Failure("give --data-port or --no-data-port, not both")
    tls = tls_cert, tls_key, tls_ca
    flags: dict[str, Any] = {
        "address": address,
        "token": read_token(token_file),
        "tls": tw.TLS(*tls) if any(tls) else None,
        "insecure": insecure or None,
        "socket_dir": socket_dir,
        "data_port": data_port,
        "metrics_port": metrics_port,
        "max_memory": max_memory,
    }
    settings = {name: value for name, value in flags.items() if value is not None}
    if no_data_port:
        settings["data_port"] = None
    if target is None or store is not None or keep is not None:
        settings["store"] = tw.Store(store, keep=keep or 1)
    server = tw.Server() if target is None else _load(target)
    server.configure(**settings)
    unwind_on_sigterm()
    with server:
        say(f"serving {target or 'a store'} on {server.address}")
        if server.metrics_address is not None:
            say(f"metrics on http://{server.metrics_address}/metrics")
        server.serve(grace)


def _load(target: str) -> "tw.Server":
    module_name, _, name = (part.strip() for part in target.partition(":"))
    folder, name = os.getcwd(), name or "server"
    if module_name.endswith(".py"):
        file = Path(module_name).absolute()
        if not file.is_file():
            raise Failure(f"there is no file {module_name}")
        folder, module_name = str(file.parent), file.stem
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.name == "<module>"]
        place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        message = f"cannot import {module_name}: {type(error).__name__}: {error}{place}"
        raise Failure(message, Exit.FAILED if theirs else Exit.BAD_INPUT) from None
    servers = {key: value for key, value in vars(module).items() if isinstance(value, tw.Server)}
    if name not in servers:
        found = ", ".join(servers) or "none"
        raise Failure(f"{module_name} has no tensorwire.Server named {name!r} (it has: {found})")
    return servers[name]

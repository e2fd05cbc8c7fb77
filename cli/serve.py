"""`tensorwire serve`: a user's server, or a store."""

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
    workers: Annotated[
        int, option("N", "Processes behind the address, for handlers that hold the GIL.", min=1)
    ] = 1,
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
    app = None if target is None else _locate(target)
    if workers > 1:
        _supervise(app, target, workers, settings, grace)
        return
    server = tw.Server() if app is None else _load(app)
    if "store" in settings:
        settings["store"] = _adjusted(server, settings["store"], bool(store), bool(keep))
    server.configure(**settings)
    unwind_on_sigterm()
    with server:
        say(f"serving {target or 'a store'} on {server.address}")
        if server.metrics_address is not None:
            say(f"metrics on http://{server.metrics_address}/metrics")
        server.serve(grace)


def _adjusted(server: "tw.Server", asked: "tw.Store", limit: bool, keep: bool) -> "tw.Store":
    """The application's own store keeps what it holds, and the setting that has no flag."""
    try:
        own = server.store
    except tw.UnsupportedError:
        return asked
    own.limit = asked.limit if limit else own.limit
    own.keep = asked.keep if keep else own.keep
    return own


def _supervise(
    app: str | None, target: str | None, workers: int, settings: Any, grace: float
) -> None:
    from ..server.supervisor import serve_workers

    if app is None:
        raise Failure("a store belongs to one server: --workers needs a MODULE:NAME")

    def ready(address: str) -> None:
        say(f"serving {target} with {workers} workers on {address}")

    serve_workers(app, settings.pop("address", None), workers, settings, ready, grace)


def _locate(target: str) -> str:
    """The "module:attribute" that a target stands for. Its folder goes on the import path."""
    module, _, name = (part.strip() for part in target.partition(":"))
    folder = os.getcwd()
    if module.endswith(".py"):
        file = Path(module).absolute()
        if not file.is_file():
            raise Failure(f"there is no file {module}")
        folder, module = str(file.parent), file.stem
    sys.path.insert(0, folder)
    return f"{module}:{name or 'server'}"


def _load(app: str) -> "tw.Server":
    from ..server.loading import load

    try:
        return load(app)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.name == "<module>"]
        if isinstance(error, tw.Error) and not theirs:
            raise Failure(str(error)) from None
        last = (theirs or frames)[-1]
        place = f"{last.filename}, line {last.lineno}"
        message = f"cannot load {app}: {type(error).__name__}: {error} ({place})"
        raise Failure(message, Exit.FAILED) from None

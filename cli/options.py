"""The arguments that several commands share."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tensorwire as tw
import typer

from .exits import Failure, unwind_on_sigterm

if TYPE_CHECKING:
    from ..client.settings import ConnectOptions

LOCAL = ":7878"
_SECONDS = {"us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}


def option(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **settings)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


def seconds(text: str | float, bare: str = "s") -> float:
    """`bare` is the unit of a number that has none."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+) *([^\d ]*)", str(text).strip().lower())
    value = float(match[1]) * _SECONDS.get(match[2] or bare, 0) if match else 0
    if not 0 < value < 1e8:
        raise typer.BadParameter(f"{text!r} is not a time: write '500us', '20ms' or '1.5s'")
    return value


def time_option(text: str) -> Any:
    return option("TIME", text, parser=seconds)


def path_option(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    return option(metavar, text, *names, parser=lambda path: Path(path).expanduser(), **settings)


Address = Annotated[str, argument("ADDRESS", "The server: host:port, host or :port.")]
AddressOrLocal = Annotated[str, argument("ADDRESS", "The server. The default is :7878.")]
AsJson = Annotated[bool, flag("--json", "Print JSON.")]
Timeout = Annotated[float | None, time_option("Give up after this long.")]
Output = Annotated[
    Path | None, path_option("FILE", "Write a .npy, .npz or .safetensors file.", "--output", "-o")
]
Select = Annotated[list[str] | None, option("NAME", "Only this name. May be repeated.")]
TokenFile = Annotated[
    Path | None, path_option("FILE", "A file with the token. Or set TENSORWIRE_TOKEN.")
]
TlsCert = Annotated[Path | None, path_option("FILE", "The certificate to show, as PEM.")]
TlsKey = Annotated[Path | None, path_option("FILE", "The key of that certificate, as PEM.")]


def read_token(file: Path | None) -> str | None:
    """There is no flag for the token itself: other users can read a command line."""
    try:
        token = file.read_text("utf-8-sig", "replace") if file else os.getenv("TENSORWIRE_TOKEN")
    except OSError as error:
        raise Failure(f"cannot read the token from {file}: {error.strerror}") from None
    if token is not None and not token.strip():  # A secret that went missing must not open a port.
        raise Failure(f"{file or 'TENSORWIRE_TOKEN'} is empty: it must hold the token")
    return token and token.strip()


@dataclasses.dataclass
class Connection:
    """How to reach a server. Each field is a flag of every command that does."""

    lane: Annotated[str, option("LANE", "auto (the default), shm, tcp or grpc.")] = "auto"
    wait: Annotated[float | None, time_option("Wait for a server that is starting.")] = None
    socket_dir: Annotated[
        Path | None, path_option("FOLDER", "Where the server's socket_dir is mounted.")
    ] = None
    token_file: TokenFile = None
    tls: Annotated[bool, flag("--tls", "Use TLS. Any --tls-* flag implies it.")] = False
    tls_ca: Annotated[
        Path | None, path_option("FILE", "Trust this authority, not the system's.")
    ] = None
    tls_cert: TlsCert = None
    tls_key: TlsKey = None
    tls_name: Annotated[str | None, option("NAME", "The name in the server's certificate.")] = None
    insecure: Annotated[bool, flag("--insecure", "Let a token leave the host without TLS.")] = False

    def options(self) -> "ConnectOptions":
        from ..transport.security import TLS

        tls = self.tls_cert, self.tls_key, self.tls_ca, self.tls_name
        return {
            "lane": self.lane.strip().lower(),
            "wait": self.wait,
            "socket_dir": self.socket_dir,
            "token": read_token(self.token_file),
            "tls": TLS(*tls) if self.tls or any(tls) else None,
            "insecure": self.insecure,
        }

    def open(self, address: str) -> "tw.Client":
        """Its tensors are NumPy arrays, wherever the server has them."""
        return tw.connect(address, **self.options() | {"framework": "numpy"})


def connects(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the fields of `Connection` in place of the command's first parameter."""
    fields = inspect.signature(Connection).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        unwind_on_sigterm()
        command(Connection(*(arguments.pop(name) for name in fields)), **arguments)

    _, *own = inspect.signature(command).parameters.values()
    parameters = [*own, *fields.values()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run

"""The commands and their arguments. The library is imported only once one of them runs."""

from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Move tensors between processes."""


@app.command()
def probe(
    address: Annotated[
        str | None, typer.Argument(help="host:port. Without it, the probe starts its own server.")
    ] = None,
) -> None:
    """Show the lane in use, and the latency and bandwidth of each lane."""
    from ..transport.errors import Error
    from .probe import run

    try:
        run(address)
    except Error as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None

"""The entry point. No module that it imports may import grpc or NumPy: `--help` needs neither."""

import io
import os
import sys

import typer

from . import call, probe, serve, status, store
from .exits import Exit, Failure, failure_of
from .terminal import complain

_commands = typer.Typer(
    help="Move tensors between processes.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    *(probe.probe, serve.serve, call.call),
    *(store.put, store.get, store.ls, store.rm),
    *(status.describe, status.stats, status.health),
):
    _commands.command()(_command)


def app() -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would log each failure a second time.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(_commands(sys.argv[1:] or ["--help"], "tensorwire", standalone_mode=False) or 0)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except Exception as error:
        failure = error if isinstance(error, Failure) else failure_of(error)
        complain(f"error: {failure}")
        return failure.code

"""How a command ends: its exit codes, the errors that lead to each, and signals."""

import enum
import re
import signal

import tensorwire as tw
import typer

# The library names its own arguments. Here they are flags.
_FLAGS = {
    "unencrypted: pass tls=": "unencrypted: pass --tls",
    "pass tls=": "pass --tls-cert and --tls-key",
    "insecure=True": "--insecure",
}


class Exit(enum.IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    UNREACHABLE = 3
    UNAUTHENTICATED = 4
    WRONG_LANE = 5
    TOO_SLOW = 6
    NOT_FOUND = 7
    INTERRUPTED = 130


class Failure(Exception):
    def __init__(self, message: str, code: Exit = Exit.BAD_INPUT) -> None:
        super().__init__(message)
        self.code = code


def failure_of(error: Exception) -> Failure:
    """Raises an error again that nobody foresaw: that is a bug, and needs its traceback."""
    if hasattr(error, "format_message"):  # Typer exports no base class for its usage errors.
        context: typer.Context | None = getattr(error, "ctx", None)
        command = context.command_path if context else "tensorwire"
        return Failure(f"{error.format_message()} (see `{command} --help`)")
    if isinstance(error, OSError):
        subject = f"{error.filename}: " if error.filename else ""
        return Failure(f"{subject}{error.strerror or error}", Exit.FAILED)
    if isinstance(error, MemoryError):
        return Failure(f"out of memory: {error}", Exit.FAILED)
    if not isinstance(error, tw.Error):
        raise error
    codes = {
        tw.InvalidArgumentError: Exit.BAD_INPUT,
        tw.UnavailableError: Exit.UNREACHABLE,
        tw.UnauthenticatedError: Exit.UNAUTHENTICATED,
        tw.NotFoundError: Exit.NOT_FOUND,
    }
    message = str(error)
    if not error.from_call:
        message = re.sub("|".join(_FLAGS), lambda match: _FLAGS[match[0]], message)
    return Failure(message, codes.get(type(error), Exit.FAILED))


def unwind_on_sigterm() -> None:
    """Make it clean up as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)

"""The error tree, and its form on the wire."""

from typing import ClassVar

from grpc import StatusCode

from ..protos import tensorwire_pb2 as pb

_MAX_MESSAGE = 8192


class Error(Exception):
    """The base of every error that tensorwire raises.

    `code` is the gRPC status. `may_have_run` is false only if no handler was entered, so that
    the call is safe to repeat.
    """

    code: ClassVar[StatusCode] = StatusCode.INTERNAL
    # Set when a call raised this. In a handler it then describes a nested call, not its own.
    from_call = False

    def __init__(self, message: str = "", *, may_have_run: bool = False) -> None:
        super().__init__(message)
        self.may_have_run = may_have_run


class InvalidArgumentError(Error):
    """An argument, a value or a frame is malformed."""

    code = StatusCode.INVALID_ARGUMENT


class UnsupportedError(Error):
    """The request is well formed, but this dtype, device or feature cannot be had."""

    code = StatusCode.UNIMPLEMENTED


class NotFoundError(Error):
    """There is no such method or output."""

    code = StatusCode.NOT_FOUND


class DeadlineExceededError(Error):
    """The timeout passed."""

    code = StatusCode.DEADLINE_EXCEEDED


class CancelledError(Error):
    """The call was given up before it ended."""

    code = StatusCode.CANCELLED


class UnavailableError(Error):
    """The peer, or the lane that was asked for, cannot be reached."""

    code = StatusCode.UNAVAILABLE


class ResourceExhaustedError(Error):
    """A limit on size, memory or queue length was reached."""

    code = StatusCode.RESOURCE_EXHAUSTED


class UnauthenticatedError(Error):
    """One side could not prove who it is."""

    code = StatusCode.UNAUTHENTICATED


class RemoteError(Error):
    """The handler raised an exception. `type_name` is the name of its type."""

    code = StatusCode.UNKNOWN
    type_name = ""

    @classmethod
    def of(cls, cause: BaseException) -> "RemoteError":
        name = type(cause).__name__
        try:
            text = str(cause)
        except Exception:  # Its __str__ is the handler's code too.
            text = "(its message cannot be read)"
        error = cls(f"{name}: {text}", may_have_run=True)
        error.type_name = name
        return error


_BY_CODE = {kind.code.value[0]: kind for kind in Error.__subclasses__()}


def for_code(code: int, message: str, may_have_run: bool) -> Error:
    return _BY_CODE.get(code, Error)(message, may_have_run=may_have_run)


def to_wire(error: Error) -> pb.Error:
    return pb.Error(
        code=error.code.value[0],
        message=str(error)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode(),
        may_have_run=error.may_have_run,
        type=getattr(error, "type_name", ""),
    )


def status(error: Error) -> tuple[StatusCode, str]:
    """An error as the end of an RPC. Its text goes in a header, where a byte may take three."""
    return error.code, to_wire(error).message.encode()[:2000].decode(errors="ignore")


def from_wire(wire: pb.Error) -> Error:
    error = for_code(wire.code, printable(wire.message), wire.may_have_run)
    if isinstance(error, RemoteError):
        error.type_name = printable(wire.type)
    return error


def of_call(error: Error) -> Error:
    error.from_call = True
    return error


def summary(error: Error) -> Error:
    """A copy to keep or raise again, without the traceback and all that its frames hold."""
    twin = type(error).__new__(type(error), *error.args)
    vars(twin).update(vars(error))
    return twin


def printable(text: str) -> str:
    """A peer's text, with whatever a terminal or a log would act on written as an escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_MAX_MESSAGE])

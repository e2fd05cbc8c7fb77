"""Errors for what the system refuses this process: memory, descriptors and threads."""

import errno
import resource

from .errors import ResourceExhaustedError

_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS


def max_descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if 0 <= limit < 1 << 30 else 1 << 30


def is_shortage(error: OSError) -> bool:
    return error.errno in _SHORTAGES


def no_socket(error: OSError) -> ResourceExhaustedError:
    advice = ": raise `ulimit -n`" if error.errno == errno.EMFILE else ""
    return ResourceExhaustedError(f"cannot open a socket ({error.strerror}){advice}")


def no_thread(error: RuntimeError) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"cannot start a thread ({error}): raise `ulimit -u`, or pids.max"
    )


def no_memory(side: str, error: MemoryError, may_have_run: bool = False) -> ResourceExhaustedError:
    """`side` is "client" or "server"."""
    error.__traceback__ = None  # Its frames hold all that was built until then.
    message = f"the {side} is out of memory: {error}".removesuffix(": ")
    return ResourceExhaustedError(message, may_have_run=may_have_run)

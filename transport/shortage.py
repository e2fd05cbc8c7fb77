"""Errors for what the system refuses this process: memory, descriptors and threads."""

import contextlib
import errno
import os
import resource
import threading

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
    """It may come after a request has gone. Whoever knows better corrects `may_have_run`."""
    message = f"no thread can start ({error}): see pids.max, `ulimit -u` and `ulimit -v`"
    return ResourceExhaustedError(message, may_have_run=True)


def check_room(descriptors: int, threads: int) -> None:
    """Take so many at once and give them back, ahead of code that cannot survive a refusal."""
    release = threading.Event()
    with contextlib.ExitStack() as taken:
        try:
            for _ in range(descriptors):
                taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            for _ in range(threads):
                thread = threading.Thread(target=release.wait, daemon=True)
                thread.start()
                taken.callback(thread.join)
        except OSError as error:
            raise no_socket(error) from None
        except RuntimeError as error:
            raise no_thread(error) from None
        finally:
            release.set()


def no_memory(side: str, error: MemoryError, may_have_run: bool = False) -> ResourceExhaustedError:
    """`side` is "client" or "server"."""
    error.__traceback__ = None  # Its frames hold all that was built until then.
    message = f"the {side} is out of memory: {error}".removesuffix(": ")
    return ResourceExhaustedError(message, may_have_run=may_have_run)

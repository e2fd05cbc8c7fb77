"""A child process that holds one open context at a time, and runs functions on what it yields."""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
_TIMEOUT = 120
_PR_SET_PDEATHSIG = 1


class WorkerError(Exception):
    """A worker raised, hung or died."""


class Worker:
    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="bench-")
        self._pipe, theirs = Pipe()
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with theirs:
            # In a group of its own, a suspended worker is hung up by the kernel if we are killed.
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": path, "TMPDIR": self._scratch.name},
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                process_group=0,
            )

    def enter(self, context: Callable[..., Any], *arguments: Any) -> None:
        self._ask("enter", context, *arguments)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(subject, *arguments)`, where the open context yielded `subject`."""
        return self._ask("run", function, *arguments)

    def exit(self) -> None:
        self._ask("exit", None)

    def processes(self) -> list[psutil.Process]:
        """The worker, and all that it started."""
        if self._process.poll() is not None:
            return []
        process = psutil.Process(self._process.pid)
        return [process, *process.children(recursive=True)]

    def close(self) -> None:
        processes = self.processes()
        self._pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._scratch.cleanup()

    def _ask(self, *request: Any) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(_TIMEOUT):
                raise WorkerError(f"no answer in {_TIMEOUT} s")
            result, error = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerError("its process died") from None
        if error:
            raise WorkerError(error)
        return result


def _settle_memory() -> None:
    """Give back what the last context left, so that the next one starts level."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _obey(pipe: Connection) -> None:
    # Once glibc has freed a block this large it reuses smaller ones, as in any long-lived process.
    # Until then, a peer that allocates for each message would pay for new pages every time.
    bytes(31 * 2**20)
    subject = None
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError, ConnectionError):
        while True:
            verb, function, *arguments = pipe.recv()
            result = error = None
            try:
                if verb == "enter":
                    subject = stack.enter_context(function(*arguments))
                elif verb == "run":
                    result = function(subject, *arguments)
                else:
                    stack.close()
                    subject = None
                    _settle_memory()
            except Exception as cause:
                if verb == "run":
                    traceback.print_exc()
                error = " ".join(f"{type(cause).__name__}: {cause}".split())
            pipe.send((result, error))


def _end_with_parent() -> None:
    """If the parent is killed, unwind and stop what we started, even from a blocked call."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


if __name__ == "__main__":
    _end_with_parent()
    # Some peers hand PyTorch read-only memory, which nothing here writes to.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    _obey(Connection(int(sys.argv[1])))

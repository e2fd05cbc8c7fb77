"""The command, as a user runs it."""

import contextlib
import os
import pty
import socket
import subprocess
import sys
from pathlib import Path

from ..harness import ROOT, Process

COMMAND = Path(sys.executable).with_name("tensorwire")


def run(*arguments, env=None, prefix=()):
    return subprocess.run(
        [*prefix, COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | (env or {}),
        timeout=60,
    )


def succeeds(*arguments, **options):
    """What it printed."""
    result = run(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def fails(code, *arguments, **options):
    """Its error, which must be one line."""
    result = run(*arguments, **options)
    assert result.returncode == code, result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def on_terminal(*arguments, env=None):
    """All that it wrote to a terminal of 80 columns."""
    ours, theirs = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    env = inherited | {"TERM": "xterm", "COLUMNS": "80"} | (env or {})
    chunks = []
    with subprocess.Popen([COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        with open(ours, "rb", 0) as screen, contextlib.suppress(OSError):  # EIO is its end.
            chunks.extend(iter(lambda: screen.read(65536), b""))
    return b"".join(chunks).decode()


class Serving(Process):
    def __init__(self, *arguments, **options):
        super().__init__(COMMAND, "serve", *arguments, **options)
        self.banner = self.line()
        self.address = self.banner.rpartition(" on ")[2]


@contextlib.contextmanager
def own_port(listening=False):
    """The address of a socket that refuses connections, or takes them and never answers."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        if listening:
            sock.listen()
        yield f"127.0.0.1:{sock.getsockname()[1]}"

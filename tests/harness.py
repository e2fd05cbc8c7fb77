"""Real servers and scripts in processes of their own, and ways to see what a process holds."""

import contextlib
import json
import os
import select
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import tensorwire as tw

ROOT = Path(__file__).parent.parent
KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30


class Process:
    """A Python process that is killed at the end of a `with` block."""

    def __init__(self, *arguments, prefix=(), env=None):
        self.popen = subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=ROOT,
            env=os.environ | (env or {}),
        )
        self.pid = self.popen.pid

    def line(self, timeout=60):
        assert select.select([self.popen.stdout], [], [], timeout)[0], "it printed nothing"
        return self.popen.stdout.readline().decode().strip()

    def tell(self, line=""):
        self.popen.stdin.write(f"{line}\n".encode())

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.popen.stdin.close()
        self.popen.stdout.close()


class ServerProcess(Process):
    """Serves the methods of the module tests.apps.<app>."""

    def __init__(self, app="basic", address="127.0.0.1:0", prefix=(), env=None, **settings):
        super().__init__(
            "-m", "tests.apps", app, address, json.dumps(settings), prefix=prefix, env=env
        )
        self.address = self.line()
        assert self.address, "the server did not start"


def _script(source):
    prelude = "import os, sys, time\nimport numpy as np\nimport tensorwire as tw\n"
    return prelude + textwrap.dedent(source)


def start_script(source, *arguments, **options):
    return Process("-u", "-c", _script(source), *arguments, **options)


def run_script(source, *arguments, prefix=(), env=None, timeout=90):
    """Runs a script that must succeed and write nothing to stderr. Returns what it printed."""
    result = subprocess.run(
        [*prefix, sys.executable, "-c", _script(source), *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | {"GRPC_VERBOSITY": "ERROR"} | (env or {}),
        timeout=timeout,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()


def eventually(condition, timeout=10):
    end = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.01)
    return value


def random_bytes(size, seed=0):
    return np.random.SFC64(seed).random_raw(size // 8 + 1).view(np.uint8)[:size]


def memory(*pids):
    """Proportional bytes of anonymous and shared memory, so that shared pages count once."""
    lines = (
        line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().split("\n")
    )
    return sum(
        int(line.split()[1]) * KiB for line in lines if line.startswith(("Pss_An", "Pss_Sh"))
    )


def system_shared_memory():
    """Counts the pages of every memfd, whether or not anybody maps them."""
    return psutil.virtual_memory().shared


def segments(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:tensorwire")


def descriptors(pid):
    return psutil.Process(pid).num_fds()


def assert_same(got, expected):
    """Equal in type, order, dtype, shape and every bit."""
    if isinstance(expected, np.ndarray | np.generic):
        assert type(got) is np.ndarray
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if got.dtype == object:
            assert got.ravel().tolist() == expected.ravel().tolist()
        else:
            assert got.tobytes() == expected.tobytes()
            assert got.flags.writeable
            assert not got.size or got.ctypes.data % 64 == 0
        return
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert np.float64(got).tobytes() == np.float64(expected).tobytes()
    else:
        assert got == expected


def echo(client, value, **options):
    return client.call("echo", {"value": value}, **options)


def count(client, key):
    return client.call("count", {"key": key})


@contextlib.contextmanager
def served(lane, app="basic", **settings):
    """A server of its own, and a client of it."""
    with ServerProcess(app, **settings) as server, tw.connect(server.address, lane=lane) as client:
        yield server, client

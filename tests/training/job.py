"""A store, two ranks of a trainer and a worker, each in a process of its own."""

import contextlib
import json
import tempfile

from ..harness import Process, ServerProcess, eventually

_RANKS = 2
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run_job(model, steps, timeout):
    """How many operations of each kind were completed and interrupted. Each `get` is checked."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorwire-training-"))
        server = stack.enter_context(ServerProcess(store=["4GiB", 2]))

        def start(role, *arguments):
            arguments = f"{__package__}.{role}", server.address, folder, model, steps, *arguments
            return stack.enter_context(Process("-m", *arguments, env=_ENVIRONMENT))

        worker, ranks = start("worker"), [start("trainer", rank, _RANKS) for rank in range(_RANKS)]
        assert worker.line(timeout) == "ready", "the worker did not start"
        for rank in ranks:
            rank.tell()

        def have_ended():
            codes = [process.popen.poll() for process in (worker, *ranks)]
            assert not any(codes), f"the worker and the ranks have the exit codes {codes}"
            return None not in codes

        eventually(have_ended, timeout)
        return json.loads(ranks[0].line()) | json.loads(worker.line())

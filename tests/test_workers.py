"""Several processes behind one address."""

import contextlib
import os
import signal
import socket

import numpy as np
import psutil
import pytest
import tensorwire as tw
from tensorwire.server.supervisor import serve_workers

from .apps.replica_load import Load
from .harness import count, eventually, start_script

APP = "tests.apps.replica:make"
SERVE = """
    from tensorwire.server.supervisor import serve_workers
    serve_workers(sys.argv[1], sys.argv[2], 2, eval(sys.argv[3]), print)
"""


@contextlib.contextmanager
def supervised(address="127.0.0.1:0", env=None, **options):
    with start_script(SERVE, APP, address, repr(options), env=env) as supervisor:
        supervisor.address = supervisor.line()
        try:
            yield supervisor
        finally:
            supervisor.popen.terminate()
            supervisor.popen.wait(30)


def workers(supervisor):
    return {child.pid for child in psutil.Process(supervisor.pid).children()}


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def supervisor():
    with supervised(token="t") as process:
        yield process


def test_one_client_keeps_every_worker_busy(supervisor, lane, tmp_path):
    with tw.connect(supervisor.address, lane=lane, token="t") as client:
        with Load(client, tmp_path / "journal") as load:
            eventually(lambda: load.next_pids() == workers(supervisor))
        assert (load.take_failures(), client.call("who")[1]) == ([], lane)


def test_a_slot_is_filled_in_the_worker_that_made_it(supervisor):
    for _ in range(6):
        with tw.connect(supervisor.address, token="t") as client:
            descriptor = client.call("expect", {"shape": [3], "dtype": "float64"})
        tw.send(np.ones(3), descriptor, token="t")


def test_a_port_in_use_is_refused_and_not_shared(supervisor):
    with pytest.raises(tw.UnavailableError, match=f"cannot listen on {supervisor.address}"):
        serve_workers(APP, supervisor.address, 1)


def test_a_dead_worker_is_replaced_even_after_failed_starts(tmp_path, capfd):
    flag, log = tmp_path / "broken", []
    with (
        supervised(env={"BROKEN_IF": str(flag)}) as supervisor,
        tw.connect(supervisor.address) as client,
        Load(client, tmp_path / "journal") as load,
    ):
        for victim in workers(supervisor):
            flag.touch()
            os.kill(victim, signal.SIGKILL)
            eventually(lambda: log.append(capfd.readouterr().err) or "status 3" in log[-1], 30)
            flag.unlink()
            eventually(lambda: len(load.next_pids()) == 2, 30)
            assert f"worker {victim} ended by signal 9" in "".join(log)
            assert len(load.take_failures()) <= load.threads


def test_sigterm_drains_the_workers_and_the_client_follows_a_restart(tmp_path):
    with supervised() as supervisor, tw.connect(supervisor.address) as client:
        pids, journal = workers(supervisor), tmp_path / "journal"
        inputs = {"journal": str(journal), "number": 0, "value": np.ones(1), "seconds": 1}
        call = client.submit("work", inputs)
        eventually(journal.exists)
        supervisor.popen.terminate()
        assert supervisor.popen.wait(30) == 0
        assert call.result()[0] in pids
        assert not any(map(psutil.pid_exists, pids))
        with pytest.raises(tw.UnavailableError, match=supervisor.address):
            count(client, "k")
        with supervised(supervisor.address) as again, Load(client, tmp_path / "next") as load:
            eventually(lambda: load.next_pids() == workers(again))
        assert load.take_failures() == []


def test_fixed_ports_are_consecutive_and_workers_end_with_a_killed_supervisor():
    def is_free(port):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    first = next(p for p in range(21000, 30000, 6) if all(map(is_free, range(p, p + 6))))
    with supervised(data_port=first, metrics_port=first + 4) as supervisor:
        assert not any(map(is_free, range(first, first + 6)))
        pids = workers(supervisor)
        supervisor.kill()
        eventually(lambda: all(map(has_ended, pids)), 30)


@pytest.mark.parametrize(
    ("app", "number", "options", "message"),
    [
        ("tests.apps.replica:with_store", 2, {}, "a store belongs to one server"),
        (APP, 2, {"store": tw.Store("1MiB")}, "a store belongs to one server"),
        (tw.Server(), 1, {}, "workers make their own servers"),
        (APP, 0, {}, "workers must be a whole number"),
        ("tests.apps.replica", 1, {}, "write 'module:attribute'"),
        ("tests.apps.absent:make", 1, {}, "there is no module"),
        ("tests.apps.replica:absent", 1, {}, "has no 'absent'"),
        ("os:sep", 1, {}, "must be a tensorwire.Server"),
        ("sys:exit", 1, {}, "ended with status 0, before it was ready"),
    ],
)
def test_a_bad_start_says_why_and_leaves_no_process(app, number, options, message):
    before = psutil.Process().children()
    with pytest.raises(tw.Error, match=message):
        serve_workers(app, None, number, options)
    assert psutil.Process().children() == before

"""One client of several servers."""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import tensorwire as tw
import trustme

from .harness import MiB, Process, ServerProcess, count, eventually, run_script, start_script
from .hosts import as_root, hosts, needs


@contextlib.contextmanager
def replicas(number=2, **settings):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(ServerProcess("replica", **settings)) for _ in range(number)]


def addresses(servers):
    return [server.address for server in servers]


def who(client):
    return client.call("who")[0]


def meets(client, pids):
    seen = set()
    eventually(lambda: seen.add(who(client)) or seen >= set(pids), 20)


@pytest.fixture(scope="module")
def pair():
    with replicas(store=["1MiB"]) as servers:
        yield servers


def test_a_call_goes_to_the_least_busy_and_a_stream_stays(pair, lane):
    with tw.connect(addresses(pair), lane=lane) as client:
        meets(client, [server.pid for server in pair])
        with client.duplex("pids") as stream:
            stream.send(0)
            busy = stream.recv()
            for _ in range(30):
                stream.send(0)
                assert stream.recv() == busy
                assert who(client) != busy


def test_store_calls_are_refused(pair):
    async def get():
        async with tw.aio.connect(addresses(pair)) as client:
            await client.get("k")

    with tw.connect(addresses(pair)) as client:
        steps = [client.get, client.watch, client.inspect, client.delete]
        steps += [lambda key, n=n: client.put(key, np.zeros(n, np.uint8)) for n in (1, 9 * MiB)]
        for step in (*steps, lambda _: client.keys(), lambda _: asyncio.run(get())):
            with pytest.raises(tw.UnsupportedError, match="a store belongs to one server"):
                step("k")
    with tw.connect([pair[0].address] * 2) as client:
        assert client.put("k", 1, version=1) == 1


def test_asyncio_and_a_pickled_client_reach_every_replica(pair):
    async def gather():
        async with tw.aio.connect(addresses(pair)) as client:
            twin, seen = pickle.loads(pickle.dumps(client)), set()
            async with twin, asyncio.timeout(20):
                while len(seen) < 4:
                    seen |= {(each, (await each.call("who"))[0]) for each in (client, twin)}
            return {pid for _, pid in seen}

    assert asyncio.run(gather()) == {server.pid for server in pair}


def test_both_sides_of_a_fork_reach_every_replica(pair, lane):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        client = tw.connect(sys.argv[2:], lane=sys.argv[1])
        child, seen, end = os.fork(), set(), time.monotonic() + 30
        while len(seen) < 2 and time.monotonic() < end:
            seen.add(client.call("who")[0])
        if child:
            os.waitpid(child, 0)
        print(sorted(seen), flush=True)
        os._exit(0)
    """
    expected = str(sorted(server.pid for server in pair))
    assert run_script(script, lane, *addresses(pair)).splitlines() == [expected] * 2


def test_one_that_answers_is_enough_and_none_is_an_error(pair):
    with tw.Server(":0") as first, tw.Server(":0") as second:
        dead = [first.address, second.address]
    with tw.connect([*dead, pair[0].address]) as client:
        assert {who(client) for _ in range(20)} == {pair[0].pid}
        assert f"replica {pair[0].address}: in use, on shm" in client.explain()
        eventually(lambda: f"replica {dead[1]}: not used: cannot connect" in client.explain())
    with pytest.raises(tw.CancelledError, match="closed"):
        who(client)
    with pytest.raises(tw.UnavailableError, match=f"none of 2 replicas.*{dead[0]}.*{dead[1]}"):
        tw.connect(dead)


def test_a_wrong_token_is_told_as_that():
    with tw.Server(":0", token="a") as first, tw.Server(":0", token="a") as second:
        with pytest.raises(tw.UnauthenticatedError):
            tw.connect([first.address, second.address], token="b")
        assert tw.connect([first.address, second.address], token="a").describe()


@pytest.mark.parametrize("bad", [[], ["a:1", 5], [["a:1"]], b"a:1", None])
def test_bad_lists_are_refused(bad):
    with pytest.raises(tw.InvalidArgumentError, match="address"):
        tw.connect(bad)


def test_a_death_costs_the_call_that_ran_there_and_no_other(lane):
    with replicas() as servers, tw.connect(addresses(servers), lane=lane) as client:
        meets(client, [server.pid for server in servers])
        held = client.submit("hold_many", {"key": "k"})
        spared = who(client)
        victim = next(server for server in servers if server.pid != spared)
        with tw.connect(victim.address) as direct:
            eventually(lambda: count(direct, "k"))
        victim.kill()
        error = held.exception(10)
        assert (type(error), error.may_have_run) == (tw.UnavailableError, True)
        assert {count(client, "k") for _ in range(100)} == {0}
        with ServerProcess("replica", victim.address) as reborn:
            meets(client, [spared, reborn.pid])


def test_a_replica_that_hangs_is_passed_over_until_it_answers(pair):
    def answers_in_a_row():
        with contextlib.suppress(tw.DeadlineExceededError):
            return all(client.call("who", timeout=0.3) for _ in range(5000))

    with tw.connect(addresses(pair)) as client:
        meets(client, [server.pid for server in pair])
        os.kill(pair[0].pid, signal.SIGSTOP)
        try:
            eventually(answers_in_a_row)
        finally:
            os.kill(pair[0].pid, signal.SIGCONT)
        meets(client, [pair[0].pid])


@pytest.mark.parametrize("kind", ["submit", "stream"])
@pytest.mark.parametrize("lent", [False, True])
def test_a_refused_request_goes_elsewhere_as_it_was_sent(lane, kind, lent):
    """Whichever replica is asked first begins to stop just as the request arrives."""
    overwritten, refusals = threading.Event(), []

    def refusing(find):
        def first_time(name):
            if refusals:
                return find(name)
            refusals.append(name)
            assert overwritten.wait(10)
            raise tw.UnavailableError("the server is stopping")

        return first_time

    with tw.Server(":0") as first, tw.Server(":0") as second:
        for server in (first, second):
            server.method(lambda value: int(value.max()), name="submit")
            server.method(lambda value: (yield int(value.max())), name="stream")
            server._service.find = refusing(server._service.find)
        with tw.connect([first.address, second.address], lane=lane) as client:
            value = np.ones(100_000, np.uint8)
            loan = client.loan(value.shape, value.dtype)
            loan.array[:] = value
            started = getattr(client, kind)(kind, {"value": loan if lent else value})
            value[:] = 9
            overwritten.set()
            assert (started.result(10) if kind == "submit" else next(started)) == 1
    assert refusals == [kind]


def serve_on(host, **settings):
    return ServerProcess("replica", f"{host.ip}:7878", host.prefix, insecure=True, **settings)


@as_root
@needs("ip", "nft")
@pytest.mark.parametrize("far_lane", ["tcp", "grpc"])
def test_three_hosts_under_load_through_every_fault(far_lane, tmp_path):
    def until(servers):
        """The failures before exactly these replicas answer."""
        failures = []

        def reached():
            load.tell()
            pids, failed = json.loads(load.line())
            failures.extend(failed)
            return set(pids) == {server.pid for server in servers}

        eventually(reached, 40)
        return failures

    with hosts(4) as (home, *far), contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serve_on(host)) for host in far]
        arguments = "tests.apps.replica_load", tmp_path / "journal", far_lane, *addresses(servers)
        load = stack.enter_context(Process("-m", *arguments, prefix=home.prefix))
        assert until(servers) == []

        servers[0].kill()
        assert len(until(servers[1:])) <= 4  # The load has as many calls in flight.
        servers[0] = stack.enter_context(serve_on(far[0]))
        assert until(servers) == []

        for index, host in enumerate(far):
            servers[index].popen.terminate()
            assert servers[index].popen.wait(20) == 0
            servers[index] = stack.enter_context(serve_on(host))
            assert until(servers) == []

        far[1].drop()
        failures = until(servers[::2])
        far[1].restore()
        failures += until(servers)
        load.tell("stop")
        assert load.line() == "each ran once"
        assert len(failures) <= 4, failures


def with_hosts_file(file, host):
    """A prefix under which `file` is /etc/hosts, in a mount namespace of its own."""
    mount = f'mount --bind {file} /etc/hosts && exec "$@"'
    return *host.prefix, "unshare", "--mount", "--propagation", "private", "sh", "-c", mount, "sh"


@as_root
@needs("ip")
def test_a_name_is_followed_as_replicas_come_and_go(tmp_path):
    script = """
        client = tw.connect("models.test:7878", tls=tw.TLS(ca=sys.argv[1]))
        print("connected")
        for line in sys.stdin:
            wanted, seen, end = eval(line), None, time.monotonic() + 30
            while seen != wanted and time.monotonic() < end:
                with client.duplex("pids"):  # It keeps the nearest replica busy.
                    seen = {client.call("who") for _ in range(300)}
            print(seen == wanted or seen)
            print(client.call("who")[1])
    """
    authority, file = trustme.CA(), tmp_path / "hosts"
    ca, pem = str(tmp_path / "ca.pem"), str(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("models.test").private_key_and_cert_chain_pem.write_to_path(pem)

    def name(*indexes):
        with open(file, "r+") as text:  # In one write, so that no look-up sees half of it.
            text.write("".join(f"{members[i].ip} models.test\n" for i in indexes).ljust(200))

    def answering(*indexes):
        caller.tell({(servers[i].pid, "tcp") for i in indexes})
        assert caller.line() == "True"
        return caller.line()

    with hosts(3) as members, contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serve_on(host, tls=[pem, pem])) for host in members]
        file.touch()
        name(1)
        prefix = with_hosts_file(file, members[0])
        caller = stack.enter_context(start_script(script, ca, prefix=prefix))
        assert caller.line() == "connected"
        assert answering(1) == "tcp"
        name(0, 2)
        answering(2)
        name(0, 1, 2)
        assert "shm" in [answering(1, 2) for _ in range(2)]  # The nearest wins when all are idle.


@as_root
@needs("ip")
def test_a_name_with_an_address_of_each_family_is_one_server(tmp_path):
    script = """
        with tw.Server("127.0.0.1:7878", store=tw.Store("1MiB")):
            print(tw.connect("localhost:7878").put("k", 1, version=1))
    """
    (file := tmp_path / "hosts").write_text("::1 localhost\n127.0.0.1 localhost\n")
    with hosts(1) as (host,):
        assert run_script(script, prefix=with_hosts_file(file, host)) == "1"

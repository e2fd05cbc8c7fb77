"""Promise 6, and the addresses that a server takes."""

import pytest
import tensorwire as tw
from tensorwire.transport.address import Address
from tensorwire.transport.limits import default_max_memory, parse_size

from .harness import ServerProcess, echo, run_script


def test_shm_is_chosen_with_no_setting(server):
    with tw.connect(server.address) as client:
        assert client.lane == client.call("context")["lane"] == "shm"
        assert client.explain().startswith("shm: in use\n")


def test_without_memfd_auto_goes_on_and_a_named_lane_fails():
    with ServerProcess("no_memfd") as server:
        with tw.connect(server.address) as client:
            assert client.lane != "shm"
            assert echo(client, 1) == 1
            assert "shm: not used: the server cannot share memory" in client.explain()
        with pytest.raises(tw.UnavailableError, match="cannot use the shm lane: the server cannot"):
            tw.connect(server.address, lane="shm")


def test_a_client_without_memfd_sends_through_the_socket(server):
    script = """
        import tests.apps.no_memfd
        value = np.arange(3_000_000)
        client = tw.connect(sys.argv[1])
        print(client.lane, (client.call("echo", {"value": value}) == value).all())
    """
    assert run_script(script, server.address) == "shm True"


def test_shm_works_in_a_python_that_was_built_without_memfd():
    """As those of conda-forge are."""
    script = """
        import fcntl
        for module in (os, fcntl):
            for name in dir(module):
                if "SEAL" in name or name.startswith(("MFD_", "memfd_")):
                    delattr(module, name)
        with tw.Server(":0", store=tw.Store()) as server, tw.connect(server.address) as client:
            client.put("key", np.arange(3_000_000))
            print(client.lane, client.get("key")[-1], tw.memory_stats()["pools"]["private"])
    """
    assert run_script(script) == "shm 2999999 {'in_use': 0, 'idle': 0}"


def test_a_socket_file_is_removed_by_its_server_or_by_the_next(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with ServerProcess(socket_dir=str(folder)):
        (killed,) = folder.iterdir()
    with tw.Server(":0", socket_dir=folder), tw.Server(":0", socket_dir=folder):
        assert len(set(folder.iterdir()) - {killed}) == 2
    assert not list(folder.iterdir())


def test_a_proxy_in_the_environment_is_not_used(server):
    script = 'print(tw.connect(sys.argv[1], lane="grpc").call("echo", {"value": 1}))'
    assert run_script(script, server.address, env={"http_proxy": "http://127.0.0.1:1"}) == "1"


def test_beyond_loopback_needs_insecure():
    with pytest.raises(tw.InvalidArgumentError, match="insecure=True"):
        tw.Server("0.0.0.0:0")
    assert tw.Server("0.0.0.0:0", insecure=True).address == "0.0.0.0:0"
    assert tw.Server().address == "127.0.0.1:7878"


def test_a_port_in_use_is_an_error(server):
    with pytest.raises(tw.UnavailableError, match="in use"):
        tw.Server(server.address).start()


def test_nobody_listening_is_an_error():
    with tw.Server(":0") as server:
        pass
    with pytest.raises(tw.UnavailableError, match=f"cannot connect to {server.address}"):
        tw.connect(server.address)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (":1", "127.0.0.1:1"),
        ("localhost", "localhost:7878"),
        (" grpc://a.b-c:80/ \n", "a.b-c:80"),
        ("[::1]:9", "[::1]:9"),
    ],
)
def test_addresses_as_people_type_them(text, address):
    assert str(Address.parse(text)) == address


@pytest.mark.parametrize("text", ["", "a:b", "a:99999", "http://a:1", "unix:/x", "a b", 7878])
def test_other_addresses_are_refused(text):
    with pytest.raises(tw.InvalidArgumentError, match="not an address"):
        tw.connect(text)


def test_sizes_as_people_type_them():
    sizes = [4096, "600kB", " 16 MiB ", "1g", "1.5KiB"]
    assert list(map(parse_size, sizes)) == [4096, 600_000, 16 << 20, 10**9, 1536]
    for size in (0, -1, "", "big", "1 x"):
        with pytest.raises(tw.InvalidArgumentError, match="not a size"):
            parse_size(size)


@pytest.mark.parametrize(
    ("line", "file"), [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/memory.limit_in_bytes")]
)
def test_max_memory_defaults_from_the_tightest_cgroup(tmp_path, line, file):
    for name, text in {
        "proc/self/cgroup": line,
        "sys/fs/cgroup/a/b/memory.max": "max\n",
        f"sys/fs/cgroup/{file}": "1000000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_max_memory(tmp_path) == 900_000

"""What a user keeps pins little more than itself, and the statistics show all that is pinned."""

import os
from pathlib import Path

import pytest
import tensorwire as tw
from tensorwire.transport.links.link import Link

from .harness import KiB, MiB, ServerProcess, assert_same, echo, eventually, random_bytes
from .harness import start_script as start

_PRELUDE = """
    from tests.harness import eventually
    from tests.test_pinning import pinned
    client, MiB = tw.connect(sys.argv[1], lane="shm"), 1 << 20

    def full(size, fill):
        return client.call("full", {"size": size, "fill": fill})

    def fork(work=lambda: True):
        ours, theirs = os.pipe()
        if (pid := os.fork()) == 0:
            os.read(ours, 1)
            os._exit(not work())
        def finish():
            os.write(theirs, b"!")
            return os.waitpid(pid, 0)[1] == 0
        return finish
"""


def pinned(pid="self"):
    """The pages that exist in the shared files which a process has mapped, touched or not."""
    files = {}
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "memfd:tensorwire" in line:
            try:
                status = os.stat(f"/proc/{pid}/map_files/{line.split()[0].lstrip('0')}")
            except FileNotFoundError:  # It has been unmapped just now.
                continue
            files[status.st_ino] = 512 * status.st_blocks
    return sum(files.values())


@pytest.fixture
def measurable():
    try:
        os.stat(next(Path("/proc/self/map_files").iterdir()))
    except PermissionError:
        pytest.skip("measuring the files behind mappings needs root")


def run(script, *arguments):
    with (
        ServerProcess(store=["1GiB", 1]) as server,
        start(_PRELUDE + script, server.address, *arguments) as child,
    ):
        return child.line(120)


@pytest.mark.parametrize("ending", ["stays", "closes"])
def test_a_small_result_kept_from_each_epoch_of_forks_pins_only_itself(measurable, ending):
    script = """
    kept = []
    for epoch in range(12):
        large = full(32 * MiB, epoch)
        kept.append(full(65536, epoch))
        finish = fork(lambda: large.min() == large.max() == epoch)
        large[::4096] += 1
        full(32 * MiB, 255)
        assert finish()
    del large
    if sys.argv[2] == "closes":
        client.close()
    eventually(lambda: pinned() < 2 * MiB, timeout=40)
    eventually(lambda: tw.memory_stats()["in_use"] == 12 * 65536)
    print([(int(each.min()), int(each.max())) for each in kept] == [(n, n) for n in range(12)])
    """
    assert run(script, ending) == "True"


@pytest.mark.parametrize("source", ["result", "loan"])
def test_what_only_a_child_still_has_is_kept_for_it_and_counted(measurable, source):
    script = """
    def make(size, fill):
        if sys.argv[2] == "result":
            return full(size, fill)
        (array := client.loan(size, "uint8").array)[:] = fill
        return array

    def is_intact():
        os.closerange(3, 1000)  # As a daemon does.
        time.sleep(0.5)
        return large.min() == large.max() == 7

    small, large = make(65536, 1), make(32 * MiB, 7)
    finish = fork(is_intact)
    del large
    for _ in range(5):
        make(32 * MiB, 9)
        time.sleep(0.1)
    assert min(pinned(), tw.memory_stats()["in_use"]) >= 32 * MiB
    assert finish()
    eventually(lambda: tw.memory_stats()["in_use"] == 65536)
    eventually(lambda: pinned() < MiB, timeout=40)
    print(small.min() == small.max() == 1)
    """
    assert run(script, source) == "True"


def test_a_child_that_drops_what_it_inherited_pins_nothing(measurable):
    script = """
    large = full(32 * MiB, 7)
    if os.fork() == 0:
        assert tw.memory_stats()["in_use"] == 32 * MiB
        del large
        sys.stdin.read()
        os._exit(0)
    del large
    eventually(lambda: tw.memory_stats()["in_use"] == 0)
    eventually(lambda: pinned() < MiB, timeout=40)
    print(True)
    """
    assert run(script) == "True"


@pytest.mark.parametrize("way", ["select", "index"])
def test_a_small_tensor_of_a_stored_version_pins_no_version(measurable, way):
    script = """
    kept = []
    for n in range(12):
        client.put("k", {"weight": np.full(30 * MiB, n, "u1"), "bias": np.full(20_000, n, "f4")})
        value = client.get("k", select=["bias"] if sys.argv[2] == "select" else None)
        assert "weight" not in value or tw.memory_stats()["pools"]["store"]["in_use"] > 30 * MiB
        kept.append(value["bias"])
    del value
    client.delete("k")
    eventually(lambda: pinned() < MiB, timeout=40)
    print([set(bias.tolist()) for bias in kept] == [{n} for n in range(12)])
    """
    assert run(script, way) == "True"


@pytest.mark.parametrize("into", [False, True])
def test_a_repeated_tensor_crosses_a_link_once_and_arrives_as_many(client, lane, monkeypatch, into):
    streamed, stream_into = [], Link._stream_into

    def counted(link, target, *arguments):
        streamed.append(target.array.nbytes)
        stream_into(link, target, *arguments)

    monkeypatch.setattr(Link, "_stream_into", counted)
    stored, other = random_bytes(2 * MiB), random_bytes(2 * MiB, seed=1)
    value = [stored, other, stored, stored[::-1], random_bytes(100 * KiB), stored[:]]
    assert_same(echo(client, value), value)
    targets = echo(client, [other] * 5) if into else None
    streamed.clear()
    got = client.call("repeat", {"value": stored, "times": 5}, into=targets)
    assert_same(got, [stored] * 5)
    assert sum(streamed) == (0 if lane == "shm" else 2 * MiB)
    got[0][:] = 0
    assert_same(got[1:], [stored] * 4)


def test_a_refused_message_with_repeats_leaves_its_link_in_step(client):
    value = [random_bytes(2 * MiB)] * 3
    with pytest.raises(tw.NotFoundError):
        client.call("nope", {"value": value})
    assert_same(echo(client, value), value)
    eventually(lambda: not client.stats()["calls"])

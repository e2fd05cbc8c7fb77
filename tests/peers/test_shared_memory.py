"""A peer that lies about segments, blocks and notices."""

import contextlib
import os
import select
import socket
import struct
import threading
import time
from unittest import mock

import psutil
import pytest
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.transport import forks
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.links.handshake import Handshake
from tensorwire.transport.memory import memfd
from tensorwire.transport.memory.block import BORROWED, FIRST_LENT, ON_GPU, PAGE
from tensorwire.transport.steward import STEWARD

from ..harness import GiB, MiB, descriptors, eventually, random_bytes, segments
from ..hosts import as_root
from .rogue import PATIENCE, Victim, allocated, file

UNAVAILABLE = tw.UnavailableError.code.value[0]
AT = 77 << 44  # The start of the rogue's segment.


@pytest.fixture(params=["same user", "other user"])
def either(request, victims, side):
    return victims(side) if request.param == "same user" else victims(side, other_user=True)


@pytest.fixture
def wary(victims, side):
    return victims(side, other_user=True)


def refuses(victim, fault, fd, sizes, blocks, **notice):
    with victim.growing_less_than(16 * MiB), victim.rogue("shm") as rogue:
        rogue.announce(fd, 77, **notice)
        rogue.send(rogue.frame(*sizes, blocks=blocks))
        with pytest.raises(tw.Error, match=fault):
            rogue.outcome()
    assert victim.works("shm")
    eventually(lambda: not victim.held())


def test_a_rogue_that_keeps_the_rules_is_believed(either):
    for block, notice in ((AT, {}), (AT | BORROWED, {"sealed_size": MiB})):
        seal = "writers" if notice else "size"
        with file(MiB, MiB, seal) as fd, either.rogue("shm") as rogue:
            rogue.announce(fd, 77, **notice)
            rogue.send(rogue.frame(MiB, blocks=[block]))
            assert rogue.outcome() == 1


@pytest.mark.parametrize(
    ("block", "fault"),
    [
        (AT + PAGE, "past its segment"),
        (AT | 1 << 43, "past its segment"),
        (AT + 8, "unaligned"),
        (AT + 64, "unaligned"),
        (9 << 44, "never shared"),
        (AT | BORROWED, "never shared"),
        (AT | ON_GPU, "GPU memory"),
    ],
)
def test_a_block_outside_the_segments_is_refused(either, block, fault):
    with file(MiB, MiB) as fd:
        refuses(either, fault, fd, [MiB], [block])


@pytest.mark.parametrize("offsets", [(0, 0), (0, MiB - PAGE), (MiB - PAGE, 0)])
@pytest.mark.parametrize("vault", [False, True])
def test_overlapping_blocks_are_refused(victim, offsets, vault):
    with file(2 * MiB, 2 * MiB) as fd:
        blocks = [AT + offset + BORROWED * vault for offset in offsets]
        refuses(victim, "overlaps", fd, [MiB, MiB], blocks, sealed_size=2 * MiB * vault)


@pytest.mark.parametrize("vault", [False, True])
def test_a_file_that_could_fault_is_never_mapped(either, vault):
    block, notice = AT + BORROWED * vault, {"sealed_size": MiB * vault}
    with file(MiB, MiB, seal=None) as fd:
        refuses(either, "not sealed", fd, [MiB], [block], **notice)
    with socket.socket(socket.AF_UNIX) as sock:
        refuses(either, "cannot map", sock.fileno(), [MiB], [block], **notice)
    with file(PAGE, PAGE, "writers" if vault else "size") as fd:
        refuses(either, "shorter|past its segment", fd, [MiB], [block], **notice)


@pytest.mark.parametrize(
    ("size", "part", "vault", "fault"),
    [
        (8 * GiB, 8 * GiB, False, "max_memory"),
        (8 * GiB, 8 * GiB, True, "max_memory"),
        (8 * GiB, 32 * MiB, True, "holes"),
        (1 << 50, MiB, False, "shared too much"),
        (1 << 50, MiB, True, "shared too much"),
    ],
)
def test_a_huge_sparse_file_is_refused_unread(either, size, part, vault, fault):
    with file(size, seal="writers" if vault else "size") as fd:
        refuses(either, fault, fd, [part], [AT + BORROWED * vault], sealed_size=size * vault)
        assert allocated(fd) == 0


def test_another_users_vault_must_be_whole_for_good(wary):
    with file(MiB, MiB) as fd:  # Its holes could be made later.
        refuses(wary, "not sealed against writers", fd, [MiB], [AT | BORROWED], sealed_size=MiB)
    with file(3 * MiB, seal=None) as fd:  # It has pages enough, but elsewhere.
        os.pwrite(fd, bytes(2 * MiB), MiB)
        memfd.seal(fd, against_writers=True)
        refuses(wary, "holes", fd, [MiB], [AT | BORROWED], sealed_size=MiB)


@pytest.mark.parametrize("number", [77, FIRST_LENT])
def test_holes_in_another_users_segment_are_read_without_filling_them(wary, number):
    with file(8 * GiB, PAGE) as fd, wary.rogue("shm") as rogue:
        rogue.announce(fd, number)
        rogue.send(rogue.frame(16 * MiB, blocks=[number << 44]))
        assert rogue.outcome() == 1
        assert allocated(fd) <= 2 * MiB  # One page, which may be a huge one.


@as_root
def test_holes_stay_holes_when_their_owner_hides_them(server):
    """Linux calls every page present to one who may not write to the file."""
    with Victim("server", server.address, other_user=True) as victim:
        assert victim.works("shm")  # Loads every module while the files can still be read.
        victim.evaluate("os.setuid(12345)")
        with file(16 * MiB, PAGE) as fd, victim.rogue("shm") as rogue:
            os.fchmod(fd, 0)
            rogue.announce(fd, 77)
            rogue.send(rogue.frame(16 * MiB, blocks=[AT]))
            assert rogue.outcome() == 1
            assert allocated(fd) <= 2 * MiB


def test_copies_of_another_users_vaults_count_against_max_memory(victims, server):
    victim = victims("client", other_user=True)
    value = {name: random_bytes(12 * MiB, seed) for seed, name in enumerate("ab")}
    with tw.connect(server.address) as writer:
        writer.put("wary", value)
        get = f"futures.append(client({server.address!r}, 'shm').get('wary'))"
        victim.evaluate(get), victim.evaluate(get)
        assert victim.held() == 48 * MiB
        with pytest.raises(tw.ResourceExhaustedError, match="max_memory"):
            victim.evaluate(get)
        assert victim.evaluate("futures[1]['b'][-64:].tolist()") == value["b"][-64:].tolist()
        victim.disconnect(server.address, "shm")
        writer.delete("wary")
    assert victim.held() == 0


def test_blocks_that_are_freed_twice_or_were_never_sent_are_not_handed_out_twice(server):
    with tw.connect(server.address, lane="shm") as client:
        session = client._endpoint.ready_lane().session
        first = client.call("full", {"size": MiB, "fill": 9})
        # The true report is never sent. Once the block is reused, it would be a new lie.
        with forks.LOCK:
            del first
            assert session.inbound.collect() == [1 << 44]
        lies = [5, 2**64 - 1, *(1 << 44 | flag for flag in (0, 0, 0, BORROWED, ON_GPU))]
        session.notices.send(freed=[*lies, FIRST_LENT << 44])
        eventually(lambda: not client.stats()["peers"][-1]["pools"]["shared_out"]["in_use"])
        replies = [client.call("full", {"size": MiB, "fill": fill}) for fill in range(4)]
        assert [reply.max() for reply in replies] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (struct.pack("<IIII", 2**31, 0, 0, 0), "over the limit of 64 MiB"),
        (struct.pack("<IIII", 0, 0, 3, 0) + bytes(3), "one block for each"),
        (struct.pack("<IIII", 0, 0, 40_000, 0) + bytes(40_000), "4096 blocks may be reported"),
    ],
    ids=lambda value: "",
)
def test_bad_lengths_are_refused(victim, data, fault):
    with victim.rogue("shm") as rogue:
        rogue.link.sock.sendall(data)
        with pytest.raises(tw.Error, match=fault):
            rogue.outcome()
    assert victim.works("shm")


@pytest.mark.parametrize(
    "data", [b"\xff\xff", pb.Notice(freed=range(5000)).SerializeToString()], ids=["noise", "long"]
)
def test_nonsense_on_the_control_socket_ends_the_session(victim, data):
    with victim.rogue("shm") as rogue:
        rogue.link.session.notices.sock.send(data)
        eventually(rogue.link.hung_up)
    assert victim.works("shm")


@contextlib.contextmanager
def flooding(sock, data, fds=()):
    """Yields a list with an item for each datagram that has gone."""
    sent, stop = [], threading.Event()

    def flood():
        while not stop.is_set():
            try:
                sent.append(socket.send_fds(sock, [data(len(sent))], fds))
            except BlockingIOError:
                select.select([], [sock], [], 0.05)

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        yield sent
    finally:
        stop.set()
        thread.join()


FALSE_REPORTS = pb.Notice(freed=range(AT, AT + 4096 * PAGE, PAGE)).SerializeToString()
FLOODS = {
    "reports": lambda count: FALSE_REPORTS,
    "drops": lambda count: pb.Notice(dropped=5).SerializeToString(),
    "segments": lambda count: pb.Notice(added=1 + count).SerializeToString(),
    "vaults": lambda count: pb.Notice(added=1 + count, sealed_size=PAGE).SerializeToString(),
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_of_notices_gets_a_share_of_the_time_and_leaves_nothing(victim, kind):
    assert victim.works("shm")
    before = descriptors(victim.pid), segments(victim.pid)
    process = psutil.Process(victim.pid)
    victim.ration_notices()
    with (
        victim.growing_less_than(24 * MiB),
        file(PAGE, PAGE) as fd,
        victim.rogue("shm") as rogue,
        flooding(rogue.link.session.notices.sock, FLOODS[kind], [fd]) as sent,
    ):
        eventually(victim.rests_from_notices)
        start, used = time.monotonic(), sum(process.cpu_times()[:2])
        eventually(lambda: len(sent) > 100 and time.monotonic() > start + 0.3)
        assert sum(process.cpu_times()[:2]) - used < 0.6 * (time.monotonic() - start)
        assert victim.works("shm")
        victim.relieve()
    eventually(lambda: descriptors(victim.pid) <= before[0] and segments(victim.pid) <= before[1])


def test_a_peer_that_never_reads_its_notices_is_dismissed(victims):
    victim = victims("server")
    victim.keep_few_notices()
    with victim.rogue("shm") as rogue:
        control = rogue.link.session.notices.sock
        STEWARD.now(lambda: STEWARD.unwatch(control))
        # Each frame is refused, and each of its blocks reported.
        message = rogue.frame(1, blocks=[AT + PAGE * n for n in range(5000)])
        message.head += pb.Frame(parts=[{"size": 1}] * 4999).SerializeToString()

        def is_dismissed():
            try:
                rogue.send(message)
                return rogue.link.recv(NEVER.within(PATIENCE)).error.code == UNAVAILABLE
            except tw.UnavailableError:
                return True

        eventually(is_dismissed, PATIENCE)
        STEWARD.watch(control, rogue.link.session._on_readable)
    victim.relieve()
    assert victim.works("shm")


def test_a_control_socket_of_another_kind_is_refused(victims):
    victim = victims("client")
    send = Handshake.send_socket
    with (
        tw.Server(":0") as server,
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as other,
        open(os.devnull) as null,
    ):
        for passed in (other, null):
            with (
                mock.patch.object(
                    Handshake, "send_socket", lambda self, _, it=passed: send(self, it)
                ),
                pytest.raises(tw.UnavailableError, match="other than a control socket"),
            ):
                victim.round_trip(server.address, "shm", 1)

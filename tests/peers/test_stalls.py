"""A peer that stops in the middle of a frame, or never reads."""

import contextlib
import itertools
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tensorwire as tw
from tensorwire.client.lanes import LANES
from tensorwire.server.dispatch import Dispatch
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.encode import encode
from tensorwire.transport.links.link import BY_CUDA_IPC

from ..harness import KiB, MiB, echo, eventually, random_bytes
from .rogue import MAX_MEMORY, PATIENCE

MOST = MAX_MEMORY - 4 * MiB
HALF_HEADERS = b"\1\0\0", struct.pack("<IIII", 60 * MiB, 0, 0, 0) + bytes(1000)


@pytest.mark.parametrize("lane", ["shm", "tcp"])
def test_half_a_frame_and_then_the_end_is_an_error(victim, lane):
    for half in (*HALF_HEADERS, None):
        with victim.rogue(lane) as rogue:
            if half is None:
                rogue.link.send(rogue.frame(MOST, body=KiB), NEVER)
            else:
                rogue.link.sock.sendall(half)
            rogue.link.abort(socket.SHUT_WR)
            with pytest.raises(tw.UnavailableError, match="lost"):
                rogue.outcome()
    assert victim.works(lane)
    eventually(lambda: not victim.held())


def test_a_stall_anywhere_in_a_frame_is_given_up(victims):
    """All at once, since each takes the time limit."""
    stalls = [(lane, half) for lane in ("shm", "tcp") for half in HALF_HEADERS]
    stalls += [(lane, [0]) for lane in LANES] + [("shm", [BY_CUDA_IPC])]
    pair = [victims(side, stall=1) for side in ("server", "client")]
    with contextlib.ExitStack() as cleanup:
        rogues = []
        for victim, (lane, half) in itertools.product(pair, stalls):
            rogues.append(rogue := cleanup.enter_context(victim.rogue(lane)))
            if isinstance(half, bytes):
                rogue.link.sock.sendall(half)
            else:
                rogue.send(rogue.frame(MiB, blocks=half) if half[0] else rogue.frame(MiB, body=9))
        for rogue in rogues:
            with pytest.raises(tw.UnavailableError, match=r"mid-frame|lost|cut off"):
                rogue.outcome()
        for victim in pair:
            eventually(lambda victim=victim: not victim.held())
            assert victim.works("shm")


def test_room_that_a_stalled_body_has_reserved_goes_to_a_good_peer(victim, lane):
    with victim.rogue(lane) as rogue:
        rogue.send(rogue.frame(MOST, body=KiB))
        eventually(lambda: victim.held() == MOST)
        assert victim.works(lane, MiB)
        assert victim.held() >= MOST  # While there is room for both, it may take its time.
        assert victim.works(lane, 8 * MiB)
        with pytest.raises(tw.ResourceExhaustedError, match="max_memory"):
            rogue.outcome()
    eventually(lambda: not victim.held())


@pytest.mark.parametrize(("piece", "keeps_it"), [(1, False), (512 * KiB, True)])
def test_a_body_keeps_its_room_only_if_it_moves_at_a_pace(victims, piece, keeps_it):
    victim, stop = victims("server", grace=1 if keeps_it else 0.2), threading.Event()

    def feed(rogue):
        left = MOST
        while left and not stop.wait(0.02):
            with contextlib.suppress(BlockingIOError):
                left -= rogue.link.sock.send(bytes(min(piece, left)))
        return rogue.outcome()

    with victim.rogue("tcp") as rogue, tw.connect(victim.address) as client:
        value = random_bytes(8 * MiB)
        echo(client, value)
        rogue.send(rogue.frame(MOST))
        eventually(lambda: victim.held() == MOST)
        with ThreadPoolExecutor() as pool, contextlib.ExitStack() as checks:
            checks.callback(stop.set)
            feeding = pool.submit(feed, rogue)
            assert (echo(client, value) == value).all()  # It waits for the room either way.
        if keeps_it:
            assert feeding.result() == 0
        else:
            assert type(feeding.exception()) is tw.ResourceExhaustedError
    eventually(lambda: not victim.held())


@pytest.mark.parametrize("lane", ["tcp", "grpc"])
def test_inputs_that_an_unread_result_holds_make_way_for_a_good_client(victims, lane):
    victim = victims("server")
    with victim.rogue(lane) as rogue:
        rogue.link.two_way = False
        rogue.send(rogue.frame(MOST, body=MOST))
        eventually(lambda: victim.held() == MOST)
        # On gRPC the request may still be on its way, and then it keeps its room.
        eventually(lambda: victim.evaluate("any(t.patient for t in transfers.TRANSFERS.open)"))
        assert victim.works(lane, 8 * MiB)
    eventually(lambda: not victim.held())


@pytest.mark.parametrize("lane", ["shm", "tcp"])
def test_a_client_that_asks_and_never_reads_is_held_back(victims, lane):
    victim = victims("server")
    request = encode(("inputs", "full", 0, False), {"size": 4 * MiB, "fill": 1})
    with victim.growing_less_than(MAX_MEMORY), victim.rogue(lane) as rogue:
        for _ in range(100):
            rogue.send(request)
        # A result with a body is stuck, and on shm only once shared memory has run out.
        eventually(lambda: victim.evaluate("bool(servers[0]._service.find('full').gate._unsent)"))
        with tw.connect(victim.address, lane=lane) as client:
            assert client.call("full", {"size": MiB, "fill": 7}, timeout=PATIENCE).min() == 7


def test_a_server_that_never_reads_costs_a_timeout_and_no_memory(victims, lane):
    victim = victims("client")
    with victim.rogue(lane) as rogue, mock.patch.object(Dispatch, "replies", rogue.replies):
        value = f"np.broadcast_to(np.uint8(1), {200 * MiB if lane != 'shm' else MiB})"
        with victim.growing_less_than(48 * MiB), pytest.raises(tw.DeadlineExceededError):
            victim.evaluate(f"echo(client({rogue.address!r}, {lane!r}), {value}, timeout=0.3)")
    assert victim.works(lane)

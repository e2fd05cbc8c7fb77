"""What the peer of an shm session sends: handshake, notices, notes and windows of GPU memory."""

import contextlib
import fcntl
import os
import socket
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.encode import encode
from tensorwire.transport.form import Form
from tensorwire.transport.gpu import cuda
from tensorwire.transport.links.handshake import Handshake, Issuer
from tensorwire.transport.links.session import Session
from tensorwire.transport.links.shm import ShmLink
from tensorwire.transport.loan import Loan
from tensorwire.transport.memory import memfd
from tensorwire.transport.memory.block import BORROWED, FIRST_LENT, ON_GPU, SEGMENT_SHIFT
from tensorwire.transport.packed import pack
from tensorwire.transport.steward import STEWARD

from ..gpu import fake, rig
from ..harness import KiB, MiB, descriptors, eventually
from . import wire
from .mutation import serialized
from .oracle import check_value

_FORMS = Form("numpy"), Form("tensor"), Form("tensor", "cuda:1")
_MAX_SEGMENT = 1 << 36
_SLAB = 2 * MiB


def _open_import(device, handle):
    """The peer is in this process, where no real handle would open. Even ones are taken."""
    if handle[-1] % 2:
        raise tw.Error("CUDA: invalid handle")
    return cuda.allocate(device, _SLAB, pinned=False), _SLAB


@contextlib.contextmanager
def _handles_that_open():
    """Also fails if the fake CUDA has seen a violation."""
    before = fake.counters()["violations"]
    close_import = partial(cuda.free, pinned=False)
    with mock.patch.multiple(cuda, open_import=_open_import, close_import=close_import):
        yield
    assert fake.counters()["violations"] == before


@dataclass
class Greeting:
    """Hellos from a peer that lacks the secret."""

    hellos: list[pb.Hello]
    dials: bool
    excess: int = 0

    def run(self):
        hellos = map(serialized, self.hellos)
        stream = b"".join(bytes([(len(data) + self.excess) % 256]) + data for data in hellos)
        with wire.socket_pair() as (ours, theirs), contextlib.suppress(tw.Error):
            wire.finish(theirs, stream)
            handshake = Handshake(ours, "shm", NEVER)
            handshake.dial(pb.ConnectResponse()) if self.dials else handshake.answer(Issuer())
            raise AssertionError("the peer was let in")


@dataclass
class Datagram:
    notice: pb.Notice
    size: int = -1  # Of the memfd that comes with it, if any.
    filled: int = 0
    seals: int = 0

    def send(self, sock):
        with contextlib.ExitStack() as stack, contextlib.suppress(BrokenPipeError):
            fds = []
            if self.size >= 0:
                fds.append(fd := memfd.create(0))
                stack.callback(os.close, fd)
                os.write(fd, bytes(max(0, min(self.filled, 2 * MiB))))
                os.ftruncate(fd, min(self.size, _MAX_SEGMENT))
                fcntl.fcntl(fd, memfd._ADD_SEALS, self.seals % 32)
            socket.send_fds(sock, [serialized(self.notice)], fds)

    @classmethod
    def all_in(cls, sock):
        with contextlib.suppress(BlockingIOError):
            while True:
                data, fds, *_ = socket.recv_fds(sock, 64 * KiB, 1)
                datagram = cls(pb.Notice.FromString(data))
                for fd in fds:
                    status = os.fstat(fd)
                    datagram.size, datagram.filled = status.st_size, 512 * status.st_blocks
                    datagram.seals = fcntl.fcntl(fd, memfd._GET_SEALS)
                    os.close(fd)
                yield datagram


@dataclass
class Conversation:
    before: list[Datagram]
    frames: list[wire.Frame]
    after: list[Datagram]
    form: int = 0
    same_user: bool = True
    keeps: bool = False  # The receiver still holds each value when the next one comes.
    lends: bool = False  # The peer has blocks of ours to report.

    def run(self):
        kept = []

        def check(value):
            if self.form % len(_FORMS):
                value = wire.carried(value)
            check_value(value)
            kept.append(value if self.keeps else None)

        with _session(self.same_user) as (link, sock, control):
            if self.lends:
                _lend(link)
            for datagram in self.before:
                datagram.send(control)
            wire.finish(sock, b"".join(frame.on_socket() for frame in self.frames))
            budget = wire.receive_all(link, _FORMS[self.form % len(_FORMS)], check)
            for datagram in self.after:
                datagram.send(control)
            link.session.usage()
        check_value(kept)  # They outlive the session.
        kept.clear()
        assert budget.held() == 0


@contextlib.contextmanager
def _session(same_user=True):
    """A real link, and the peer's ends of its socket and of its control socket."""
    with wire.socket_pair() as pair, wire.socket_pair(socket.SOCK_SEQPACKET) as control:
        session = Session(control[0], os.geteuid() + (not same_user), wire.MAX_MEMORY, list)
        link = ShmLink(pair[0], session)
        try:
            yield link, pair[1], control[1]
        finally:
            control[1].shutdown(socket.SHUT_WR)
            link.close()
        assert session.ended.wait(20), "the session did not end"


def _lend(link):
    session = link.session
    with contextlib.suppress(tw.DeadlineExceededError):
        session.ipc.why_not(0, NEVER.within(0))  # Its test now waits for an answer.
    session.ipc.why_not = lambda device, deadline: ""
    loans = [Loan(session, 64 * KiB, "uint8", form) for form in _FORMS[1:]]
    link.send(encode(("item",), [wire.LARGE, *loans]), NEVER)


def _recorded(make):
    """What a real link sends for the values that `make(session)` gives."""
    with _session() as (link, sock, control):
        link.session.ipc.why_not = lambda device, deadline: ""
        for value in make(link.session):
            link.send(encode(("result", False), value), NEVER)
        return list(Datagram.all_in(control)), list(wire.Frame.all_in(sock.recv(MiB)))


def _packed(session):
    inputs, copy = pack("seed", np.zeros(MiB, np.uint8))
    copy()
    return [inputs["image"]]


def _spilled(session):
    session.ipc.exports.take = lambda *_: None
    return [rig.upload(wire.SMALL)]


def seeds():
    large, on_gpu = wire.LARGE, rig.upload(wire.SMALL)
    block = 1 << SEGMENT_SHIFT
    reports = block, FIRST_LENT * block, 2 * block | ON_GPU, block | BORROWED
    notices = [pb.Notice(freed=reports), pb.Notice(dropped=1)] + [
        pb.Notice(gpu=notice)
        for notice in (
            {"test": {"block": block, "process": b"peer"}},
            {"answer": {"block": block, "refusal": "no"}},
            {"freed": block},
            {"dropped": 1},
            {"closed": 1},
        )
    ]
    steps = []
    for make in (
        lambda session: [{"a": large, "b": wire.MEDIUM, "c": wire.MEDIUM}, large],
        lambda session: [{"words": np.full(4000, "", object), "x": wire.SMALL}],
        lambda session: [Loan(session, large.shape, "float32", Form())],
        lambda session: [Loan(session, large.shape, "float32", Form("tensor", "cuda"))],
        lambda session: [{"a": on_gpu, "b": large, "c": on_gpu}],
        _packed,
        _spilled,
    ):
        before, frames = _recorded(make)
        after = list(map(Datagram, notices))
        steps += [Conversation(before, frames, after, form, form != 2) for form in range(3)]
        steps.append(Conversation(before, frames, [], same_user=False, keeps=True))
    steps.append(Conversation(before, frames, after, lends=True))
    hellos = [pb.Hello(ticket=bytes(16), nonce=bytes(16)), pb.Hello(proof=bytes(32), session=b"a")]
    return [[step] for step in (*steps, Greeting(hellos, False), Greeting(hellos, True))]


def run(case):
    STEWARD.start()
    before = descriptors(os.getpid()) - fake.descriptors()
    with _handles_that_open():
        for step in case:
            step.run()
    eventually(lambda: descriptors(os.getpid()) - fake.descriptors() <= before)

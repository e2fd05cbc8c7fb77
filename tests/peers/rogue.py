"""The tests' own process misbehaves, as a client or as a server, towards one that it started."""

import ast
import contextlib
import os
import re
from pathlib import Path
from queue import SimpleQueue
from unittest import mock

import numpy as np
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.server.dispatch import Dispatch
from tensorwire.transport import errors
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.form import Form
from tensorwire.transport.memory import memfd
from tensorwire.transport.memory.budget import Budget
from tensorwire.transport.message import Body, Message, Part

from ..harness import KiB, MiB, Process, echo, random_bytes

MAX_MEMORY = 64 * MiB
PATIENCE = 30  # Half the real limit on a stall, and far more than any refusal needs.


class Puppet(Process):
    """`puppet.name(...)` calls that function of puppet.py in a process of its own."""

    def __init__(self):
        super().__init__("-m", "tests.peers.puppet")

    def evaluate(self, expression):
        self.tell(expression)
        line = self.line(PATIENCE)
        assert line, "it has crashed"
        worked, value = ast.literal_eval(line)
        if not worked:
            raise getattr(tw, value[0])(value[1], may_have_run=value[2])
        return value

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.evaluate(f"{name}(*{args!r}, **{kwargs!r})")

    @contextlib.contextmanager
    def growing_less_than(self, size):
        """At the peak, and counting shared pages too."""

        def peak():
            status = Path(f"/proc/{self.pid}/status").read_text()
            return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * KiB

        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        before = peak()
        yield
        assert peak() - before < size


def tensor(**fields):
    return pb.Value(name="value", tensor=pb.Tensor(**{"dtype": pb.DTYPE_INT32} | fields))


def refusal(client, send):
    """The error that the server answers `send(link)` with. The client must work afterwards."""
    lane = client._endpoint.lane(NEVER)
    link = lane.take(NEVER)
    try:
        send(link)
        error = errors.from_wire(link.recv(NEVER.within(10)).error)
    finally:
        lane.give(None, link, reusable=False)
    assert not error.may_have_run
    assert (echo(client, random_bytes(MiB)) == random_bytes(MiB)).all()
    return error


@contextlib.contextmanager
def file(size, filled=0, seal="size"):
    """A memfd that starts with so many bytes of 1. `seal` is "size", "writers" or None."""
    fd = memfd.create(size)
    try:
        os.pwrite(fd, b"\1" * filled, 0)
        if seal:
            memfd.seal(fd, against_writers=seal == "writers")
        yield fd
    finally:
        os.close(fd)


def allocated(fd):
    return 512 * os.fstat(fd).st_blocks


class Rogue:
    """One call whose frames the test writes. Its `link` leads to the victim, on either side."""

    def frame(self, *sizes, blocks=(), body=0):
        """It has a tensor of each size, in these blocks. Of its body, only `body` bytes come."""
        items = [tensor(dtype=pb.DTYPE_UINT8, shape=[n], part=i + 1) for i, n in enumerate(sizes)]
        value = items[0] if len(items) == 1 else pb.Value(name="value", list={"items": items})
        head = pb.Frame(parts=[pb.Part(size=size) for size in sizes], **self._carrying(value))
        message = Message(head.SerializeToString())
        if body:
            message.body = Body([Part(body, [(0, np.ones(body, np.uint8))])])
        message.blocks = blocks
        return message

    def announce(self, fd, number, **fields):
        self.link.session.notices.send_now(fd, added=number, **fields)


class RogueClient(Rogue):
    def __init__(self, victim, lane, cleanup):
        client = cleanup.enter_context(tw.connect(victim.address, lane=lane))
        self._lane = client._endpoint.lane(NEVER)
        self.link = self._lane.take(NEVER)
        self.link.two_way = True  # Or gRPC would end the request after its first frame.
        cleanup.callback(self._lane.give, None, self.link, False)

    def _carrying(self, value):
        return {"request": pb.Request(method="echo", inputs=[value])}

    def send(self, message):
        self.link.send(message, NEVER.within(PATIENCE))

    def outcome(self):
        """Raises the victim's error. Otherwise, the highest byte that it got."""
        deadline = NEVER.within(PATIENCE)
        head = self.link.recv(deadline)
        if head.error is not None:
            raise errors.from_wire(head.error)
        return int(self.link.recv_value(head, Form(), Budget(1 << 40), deadline).max())


class RogueServer(Rogue):
    def __init__(self, victim, lane, cleanup):
        self._victim, self._frames, links = victim, SimpleQueue(), SimpleQueue()

        def replies(call):
            links.put(call.link)
            yield from iter(self._frames.get, None)
            self._frames.put(None)  # For any other call.

        self.replies = replies
        server = tw.Server(":0").start()
        self.address = server.address
        cleanup.callback(server.stop, 0)
        cleanup.callback(self._frames.put, None)
        cleanup.callback(victim.disconnect, server.address, lane)
        with mock.patch.object(Dispatch, "replies", replies):
            victim.ask(server.address, lane, "anything")
            self.link = links.get(timeout=PATIENCE)

    def _carrying(self, value):
        return {"response": pb.Response(outputs=value, last=True)}

    def send(self, message):
        self._frames.put(message)

    def outcome(self):
        return self._victim.answer()


class Victim(Puppet):
    """With little memory. It is a server, or a client of `good`, and a rogue's peer as well."""

    def __init__(self, side, good, other_user=False):
        super().__init__()
        self.side, self._good = side, good
        self.tighten(MAX_MEMORY)
        if other_user:
            self.distrust()
        if side == "server":
            self.address = self.serve(max_memory=MAX_MEMORY)

    @contextlib.contextmanager
    def rogue(self, lane):
        with contextlib.ExitStack() as cleanup:
            yield (RogueClient if self.side == "server" else RogueServer)(self, lane, cleanup)

    def works(self, lane, size=MiB):
        """Whether a call with a good peer does."""
        if self.side == "client":
            return self.round_trip(self._good, lane, size)
        with tw.connect(self.address, lane=lane) as client:
            value = random_bytes(size)
            return (echo(client, value, timeout=PATIENCE) == value).all()

    def held(self):
        """Of its max_memory."""
        budget = "servers[0]._service.budget" if self.side == "server" else "call._BUDGET"
        return self.evaluate(f"{budget}.held()")

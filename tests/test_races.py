"""Orders of events that threads meet only seldom, brought about on purpose."""

import threading

import pytest
import tensorwire as tw
from tensorwire.transport.memory.inbound import Inbound

from .harness import MiB, random_bytes


def test_a_handlers_failure_does_not_free_the_item_that_its_thread_is_reading(monkeypatch):
    claiming, failed, refused = threading.Event(), threading.Event(), []
    adopt = Inbound.adopt

    def slow_adopt(*arguments):
        claiming.set()
        failed.wait(10)
        return adopt(*arguments)

    monkeypatch.setattr(Inbound, "adopt", slow_adopt)
    monkeypatch.setattr(Inbound, "refuse", lambda _, block: refused.append(block))
    with tw.Server(":0") as server, tw.connect(server.address, lane="shm") as client:
        items_read = []

        @server.method
        def fail(items: tw.Stream):
            reader = threading.Thread(target=lambda: items_read.append(next(items)))
            items_read.append(reader)
            reader.start()
            claiming.wait(10)
            raise tw.NotFoundError("on purpose")

        with client.duplex("fail") as stream:
            stream.send(random_bytes(MiB))
            with pytest.raises(tw.NotFoundError):
                stream.recv()
        failed.set()
        items_read[0].join()
        assert not refused
        assert (items_read[1] == random_bytes(MiB)).all()

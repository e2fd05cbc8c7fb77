"""Orders of events that threads meet only seldom, brought about on purpose."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorwire as tw
from tensorwire.client.rpcs import OneRequestRpc
from tensorwire.transport.memory.inbound import Inbound
from tensorwire.transport.memory.vault import Shares

from .harness import MiB, echo, eventually, random_bytes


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


def test_a_get_that_is_left_just_before_its_reply_keeps_nothing_mapped(monkeypatch):
    shared, left, share = threading.Event(), threading.Event(), Shares.share

    def slow_share(*arguments):
        block = share(*arguments)
        shared.set()
        left.wait(10)
        return block

    monkeypatch.setattr(Shares, "share", slow_share)
    with tw.Server(":0", store=tw.Store("8MiB")) as server, tw.connect(server.address) as client:
        server.store.put("k", random_bytes(2 * MiB))
        borrowed = client._endpoint.ready_lane().session.borrowed
        stream = client.stream("tensorwire.get", {"key": "k"})
        eventually(lambda: shared.is_set() and borrowed._unclaimed)
        stream.close()
        left.set()
        eventually(lambda: not borrowed._unclaimed)


def test_an_rpc_that_is_cut_off_after_its_error_keeps_no_inputs(server, monkeypatch, no_gc):
    recv = OneRequestRpc.recv

    def recv_then_cut_off(rpc, **options):
        data = recv(rpc, **options)
        rpc.cancel()
        return data

    with tw.connect(server.address, lane="grpc") as client:
        monkeypatch.setattr(OneRequestRpc, "recv", recv_then_cut_off)
        alive = weakref.ref(value := random_bytes(100))
        try:
            client.call("nope", {"value": value})
        except tw.NotFoundError:
            del value
        eventually(lambda: alive() is None)


def test_close_cancels_a_call_on_a_link_that_another_is_still_giving_back(server, key):
    paused, go = threading.Event(), threading.Event()

    class PausingSet(set):
        def discard(self, item):
            if not paused.is_set():
                paused.set()
                go.wait(10)
            super().discard(item)

    with tw.connect(server.address, lane="tcp") as client, ThreadPoolExecutor() as pool:
        client._endpoint.ready_lane().busy = PausingSet()
        first = pool.submit(echo, client, 1)
        assert paused.wait(10)
        second = client.submit("hold_many", {"key": key})
        go.set()
        assert first.result(10) == 1
        client.close()
        assert isinstance(second.exception(10), tw.CancelledError)

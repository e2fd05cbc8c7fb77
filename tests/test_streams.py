"""Streams of results and two-way streams, with plain and async handlers."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorwire as tw

from .harness import (
    MiB,
    ServerProcess,
    count,
    echo,
    eventually,
    random_bytes,
    run_script,
    served,
    start_script,
)

AHEAD = 12  # Items of 8 MiB. No lane lets a producer get further ahead than this.


@pytest.fixture(params=["", "_async"])
def flavour(request):
    return request.param


def settled(read):
    """The value of a counter once it has stopped rising."""
    values = [read()]
    while len(values) < 2 or values[-1] != values[-2]:
        time.sleep(0.5)
        values.append(read())
        assert values[-1] <= 100, "nothing holds it back"
    return values[-1]


@pytest.mark.parametrize("n", [0, 1, 5])
def test_a_stream_ends_by_itself(client, flavour, n):
    stream = client.stream("numbers" + flavour, {"n": n, "size": MiB})
    items = list(stream)
    assert [(item["index"], item["data"].max()) for item in items] == [(i, i) for i in range(n)]
    assert list(stream) == []
    with pytest.raises(EOFError):
        stream.recv()


def test_an_error_comes_after_the_items_before_it(client, flavour):
    stream = client.stream("numbers" + flavour, {"n": 2, "fail": True}, outputs=["index"])
    assert [next(stream), next(stream)] == [{"index": 0}, {"index": 1}]
    for _ in range(2):  # It never turns into a clean end.
        with pytest.raises(tw.RemoteError, match="ValueError: after the items"):
            next(stream)


@pytest.mark.parametrize("how", ["break", "with", "another thread", "drop unread", "timeout"])
def test_leaving_a_stream_runs_the_handlers_finally(client, flavour, key, how, caplog, no_gc):
    def start(**options):
        return client.stream("numbers" + flavour, {"key": key, "size": 100_000}, **options)

    caplog.set_level(logging.WARNING)
    if how == "break":
        for item in start():
            if item["index"] == 3:
                break
    elif how == "with":
        with start() as stream:
            next(stream)
        with pytest.raises(tw.CancelledError):
            next(stream)
    elif how == "another thread":
        stream = start()
        next(stream)
        threading.Timer(0.05, stream.close).start()
        with pytest.raises(tw.CancelledError):
            sum(1 for _ in stream)
    elif how == "drop unread":
        stream = start()
        eventually(lambda: count(client, key))
        del stream
    else:
        stream = start(timeout=0.3)
        eventually(lambda: count(client, f"{key} ended"))
        with pytest.raises(tw.DeadlineExceededError):
            list(stream)
    assert eventually(lambda: count(client, f"{key} ended")) == 1
    assert not caplog.records


def test_a_dead_client_ends_both_kinds_of_stream(client, server, lane, flavour, key):
    script = """
        client, flavour, key = tw.connect(sys.argv[1], lane=sys.argv[2]), *sys.argv[3:]
        one = client.stream("numbers" + flavour, {"key": key, "pause": 0.01})
        two = client.duplex("totals" + flavour, {"key": key})
        two.send(1)
        print(next(one)["index"], two.recv())
        input()
    """
    with start_script(script, server.address, lane, flavour, key) as caller:
        assert caller.line() == "0 1"
    eventually(lambda: count(client, f"{key} ended") == 2)


def test_a_producer_waits_for_a_paused_reader_and_shuts_nobody_out(client, flavour, key):
    with client.stream("numbers" + flavour, {"key": key, "size": 8 * MiB}) as stream:
        assert 0 < settled(lambda: count(client, key)) <= AHEAD
        assert len(list(client.stream("numbers" + flavour, {"n": 3}, timeout=20))) == 3
        for index in range(30):
            data = next(stream)["data"]
            assert (data.min(), data.max()) == (index, index)


def test_a_sender_waits_for_a_paused_handler(client, key):
    sent = []

    def send(stream):
        item = np.empty(8 * MiB, np.uint8)
        for index in range(30):
            item[:] = index
            stream.send(item)
            sent.append(index)
        stream.done_sending()

    with client.duplex("sizes", {"key": key}) as stream, ThreadPoolExecutor() as pool:
        sending = pool.submit(send, stream)
        assert settled(lambda: len(sent)) <= AHEAD
        list(client.stream("numbers", {"key": key, "n": 1}))
        assert list(stream) == [list(range(30))]
        sending.result()


def test_each_two_way_stream_has_its_own_state(client, flavour):
    with (
        client.duplex("totals" + flavour) as first,
        client.duplex("totals" + flavour, {"start": 100}) as second,
    ):
        for total in (1, 2, 3):
            first.send(1)
            second.send(1)
            assert (second.recv(10), first.recv(10)) == (100 + total, total)
        first.done_sending()
        first.done_sending()
        assert list(first) == ["done"]
        with pytest.raises(tw.InvalidArgumentError, match="after done_sending"):
            first.send(1)


def test_one_thread_sends_while_another_receives(client, flavour):
    def send(stream):
        for _ in range(100):
            stream.send(np.ones(300_000, np.int32))
        stream.done_sending()

    with client.duplex("totals" + flavour) as stream, ThreadPoolExecutor() as pool:
        sending = pool.submit(send, stream)
        seen = [item if isinstance(item, str) else item[-1] for item in stream]
        sending.result()
    assert seen == [*range(1, 101), "done"]


def test_a_stream_survives_a_timeout_of_recv_and_an_item_that_is_no_value(client):
    with client.duplex("totals") as stream:
        for timeout in (0, 0.05):
            with pytest.raises(tw.DeadlineExceededError, match="no item came"):
                stream.recv(timeout)
        with pytest.raises(tw.InvalidArgumentError, match=r"item\[0\]: cannot send a set"):
            stream.send([set()])
        stream.send(5)
        assert stream.recv(10) == 5


def test_a_deadline_ends_a_handler_that_waits_for_input(client, flavour, key):
    with client.duplex("totals" + flavour, {"key": key}, timeout=0.3) as stream:
        eventually(lambda: count(client, f"{key} ended"))
        with pytest.raises(tw.DeadlineExceededError):
            stream.recv(10)


def test_send_raises_the_cause_once_the_handler_has_failed(client, flavour):
    with client.duplex("totals" + flavour) as stream:
        stream.send("text")
        with pytest.raises(tw.RemoteError, match="TypeError"):
            eventually(lambda: stream.send(random_bytes(MiB)))
        with pytest.raises(tw.RemoteError, match="TypeError"):
            stream.recv()


def test_a_send_that_finds_the_end_keeps_the_unread_items(server):
    with tw.connect(server.address) as client, client.duplex("totals") as stream:
        stream.send(1)
        with pytest.raises(tw.RemoteError, match="TypeError"):
            eventually(lambda: stream.send("text"))
        assert stream.recv() == 1


def test_cancelling_a_handlers_wait_for_an_item_loses_none(client):
    with client.duplex("ticks_async") as stream:
        for index in range(30):
            time.sleep(index / 10_000)
            stream.send(index)
        stream.done_sending()
        assert list(stream) == list(range(30))


def test_a_method_is_called_with_its_own_verb(client):
    assert list(client.stream("echo", {"value": 1})) == [1]
    for start, verb in (
        (lambda: client.call("numbers"), "stream"),
        (lambda: client.call("totals"), "duplex"),
        (lambda: next(client.duplex("echo", {"value": 1})), "call"),
    ):
        with pytest.raises(tw.InvalidArgumentError, match=rf"with {verb}\(\)") as caught:
            start()
        assert not caught.value.may_have_run
    assert client.describe()["methods"]["totals_async"]["kind"] == "duplex"


def test_a_killed_server_is_an_error_and_never_a_clean_end(lane):
    with served(lane) as (server, client):
        stream, duplex = client.stream("numbers", {"pause": 0.01}), client.duplex("totals")
        next(stream)
        server.kill()
        for step in (lambda: list(stream), lambda: eventually(lambda: duplex.send(1))):
            with pytest.raises(tw.UnavailableError):
                step()


def test_nested_calls_inherit_the_deadline_and_cancellation_across_yields(client, server, key):
    with client.stream("relay", {"address": server.address, "key": key}, timeout=50) as stream:
        assert 40 < next(stream)["left"] < 50
        assert 40 < next(stream)["left"] < 50
        eventually(lambda: count(client, key))
    eventually(lambda: count(client, f"{key} cancelled"))


def test_an_async_handler_answers_fails_and_is_cancelled(client, key):
    assert client.call("nap_async", {"key": key, "seconds": 0, "value": 3}) == 3
    with pytest.raises(tw.RemoteError, match="SystemExit: from a task"):
        client.call("fail_async")
    with pytest.raises(tw.DeadlineExceededError):
        client.call("nap_async", {"key": key, "seconds": 100}, timeout=0.3)
    eventually(lambda: count(client, f"{key} ended") == 2)


def test_submit_gives_futures_and_hands_the_inputs_back(client):
    array, futures = np.empty(MiB, np.uint8), []
    for index in range(20):
        array[:] = index
        futures.append(client.submit("echo", {"value": array}))
    assert [(f.result().min(), f.result().max()) for f in futures] == [(i, i) for i in range(20)]
    assert isinstance(client.submit("nope").exception(), tw.NotFoundError)
    many = [client.submit("add", {"a": index}) for index in range(600)]
    assert [future.result()["sum"] for future in many] == list(range(1, 601))


def test_cancelling_a_future_cancels_its_call(client, key):
    future = client.submit("hold_many", {"key": key})
    eventually(lambda: count(client, key))
    assert future.cancel()
    eventually(lambda: count(client, f"{key} cancelled"))
    assert echo(client, 1) == 1


def test_a_stream_stays_with_the_parent_of_a_fork(server, lane):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        client = tw.connect(sys.argv[1], lane=sys.argv[2])
        stream = client.stream("numbers", {"n": 3})
        next(stream)
        future = client.submit("nap_async", {"key": "", "seconds": 1})
        if (pid := os.fork()) == 0:
            assert isinstance(future.exception(10), tw.CancelledError)
            try:
                next(stream)
            except tw.CancelledError:
                stream.close()
                os._exit(0)
            os._exit(1)
        print(os.waitpid(pid, 0)[1], [item["index"] for item in stream])
    """
    assert run_script(script, server.address, lane) == "0 [1, 2]"


def test_an_interrupted_stream_never_looks_complete(lane):
    script = """
        import signal
        stream = tw.connect(sys.argv[1], lane=sys.argv[2]).stream("numbers", {"pause": 5})
        next(stream)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        for _ in range(2):
            try:
                list(stream)
            except BaseException as error:
                print(type(error).__name__)
    """
    with ServerProcess() as own:
        assert run_script(script, own.address, lane) == "KeyboardInterrupt\nCancelledError"


def test_streams_and_futures_keep_a_dropped_client_open(server, lane):
    inputs = {"key": "", "seconds": 0.3, "value": 5}
    future = tw.connect(server.address, lane=lane).submit("nap_async", inputs)
    items = tw.connect(server.address, lane=lane).stream("numbers", {"n": 3, "pause": 0.1})
    assert (len(list(items)), future.result()) == (3, 5)


def test_waiting_with_wait_for_takes_no_turn(client):
    with client.duplex("patient_async") as idle, client.duplex("patient_async") as busy:
        for stream in (idle, busy, busy, idle):
            stream.send(1)
            assert stream.recv(10) == 1


def test_work_that_outlives_its_call_does_not_keep_its_deadline(client, server, key):
    client.call("leave_a_task_async", {"address": server.address, "key": key}, timeout=0.4)
    assert eventually(lambda: count(client, key)) == 7


def test_recv_keeps_its_timeout_behind_another_reader(client):
    with ThreadPoolExecutor() as pool, client.duplex("totals") as stream:
        first = pool.submit(stream.recv)
        eventually(lambda: stream._call._receiver)
        with pytest.raises(tw.DeadlineExceededError):
            stream.recv(0.05)
        stream.send(3)
        assert first.result() == 3

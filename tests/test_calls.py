"""Calls, their options, and their errors."""

import functools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb

from .harness import MiB, assert_same, count, echo, eventually, random_bytes, served


def test_inputs_are_keyword_arguments(client):
    assert client.call("add", {"a": 5}) == {"sum": 6, "difference": 4, 7: "seven"}
    assert client.call("add", {"b": 2, "a": 5})["sum"] == 7


@pytest.mark.parametrize(
    ("method", "inputs", "options", "kind", "message"),
    [
        ("nope", {}, {}, tw.NotFoundError, 'no method "nope" .*echo'),
        ("add", {}, {}, tw.InvalidArgumentError, r'needs the input "a" \(its inputs: a, b\)'),
        ("add", {"a": 1, "c": 1}, {}, tw.InvalidArgumentError, 'takes no input "c"'),
        ("anything", {1: 1}, {}, tw.InvalidArgumentError, "takes no input 1"),
        ("context", {"ctx": 1}, {}, tw.InvalidArgumentError, 'takes no input "ctx"'),
        ("add", [1], {}, tw.InvalidArgumentError, "inputs must map names"),
        (None, {}, {}, tw.InvalidArgumentError, "name must be text"),
        ("context", {}, {"timeout": "1"}, tw.InvalidArgumentError, "timeout must be a number"),
        ("context", {}, {"timeout": 0}, tw.DeadlineExceededError, "timeout passed"),
        ("context", {}, {"outputs": "sum"}, tw.InvalidArgumentError, "list of names"),
        ("context", {}, {"metadata": {"a": 1}}, tw.InvalidArgumentError, "must be text"),
        ("context", {}, {"metadata": {"a": "x" * MiB}}, tw.ResourceExhaustedError, "1 MiB"),
        ("context", {}, {"request_id": 7}, tw.InvalidArgumentError, "must be text"),
        ("context", {}, {"framework": "tf"}, tw.InvalidArgumentError, "must be one of"),
    ],
)
def test_a_wrong_call_never_runs(client, method, inputs, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        client.call(method, inputs, **options)
    assert not caught.value.may_have_run
    assert echo(client, 1) == 1


def test_a_large_refused_call_leaves_the_link_in_step(client):
    for _ in range(3):
        with pytest.raises(tw.NotFoundError):
            client.call("nope", {"value": random_bytes(20 * MiB)})
        assert_same(echo(client, random_bytes(MiB)), random_bytes(MiB))


def test_outputs_keeps_only_those_keys(client):
    assert client.call("add", {"a": 1}, outputs=iter([7, "sum"])) == {"sum": 2, 7: "seven"}
    assert client.call("add", {"a": 1}, outputs=[]) == {}
    assert client.call("bad_result", outputs=["fine"]) == {"fine": 1}  # The rest is never encoded.
    with pytest.raises(tw.NotFoundError, match=r'no output "total" .*"sum"') as caught:
        client.call("add", {"a": 1}, outputs=["total"])
    assert caught.value.may_have_run
    with pytest.raises(tw.InvalidArgumentError, match="the result is a int"):
        echo(client, 1, outputs=["a"])


def test_the_handler_sees_its_context(client, lane):
    seen = client.call("context", timeout=500, request_id="r-é", metadata={"User": "ü\n"})
    assert 400 < seen.pop("left") <= 500
    assert seen.pop("peer").startswith(("unix:pid=", "ipv4:127.0.0.1:"))
    assert seen == {
        "request_id": "r-é",
        "metadata": {"User": "ü\n"},
        "outputs": None,
        "lane": lane,
        "cancelled": False,
    }
    assert client.call("context", outputs=["outputs"]) == {"outputs": ["outputs"]}
    first, second = client.call("context"), client.call("context", timeout=float("inf"))
    assert (first["left"], second["left"], first["metadata"]) == (None, None, {})
    assert first["request_id"] != second["request_id"]


@pytest.mark.parametrize("kind", tw.Error.__subclasses__())
def test_an_error_that_a_handler_raises_keeps_its_class(client, kind):
    with pytest.raises(kind, match=r"^it broke$") as caught:
        client.call("fail", {"kind": kind.__name__})
    assert isinstance(caught.value.code, grpc.StatusCode)
    again = pickle.loads(pickle.dumps(caught.value))
    assert (type(again), again.may_have_run) == (kind, True)


@pytest.mark.parametrize("name", ["ValueError", "SystemExit", "KeyboardInterrupt", "StopIteration"])
def test_any_other_exception_is_a_remote_error(client, name):
    with pytest.raises(tw.RemoteError) as caught:
        client.call("fail", {"kind": name, "message": "é\x1b[31m"})
    assert (str(caught.value), caught.value.type_name) == (rf"{name}: é\x1b[31m", name)


def test_the_traceback_goes_to_the_servers_log(lane, caplog):
    with tw.Server(":0") as server, tw.connect(server.address, lane=lane) as client:
        server.method(lambda text: int(text) + {}[text], name="parse")
        with pytest.raises(tw.RemoteError, match="KeyError"):
            client.call("parse", {"text": "1"})
    assert "Traceback" in caplog.text
    assert "<lambda>" in caplog.text


def test_a_failed_nested_call_is_a_remote_error(client, server):
    inputs = {"address": server.address, "method": "nope", "inputs": {}}
    with pytest.raises(tw.RemoteError, match="NotFoundError: there is no method"):
        client.call("forward", inputs)


def test_a_result_that_is_no_value_names_its_place(client):
    with pytest.raises(tw.RemoteError, match=r'result\["bad"\]\[1\]: cannot send a set'):
        client.call("bad_result")


def test_a_timeout_ends_the_call_on_both_sides(client, key):
    with pytest.raises(tw.DeadlineExceededError) as caught:
        client.call("hold_many", {"key": key}, timeout=0.5)
    assert caught.value.may_have_run
    eventually(lambda: count(client, f"{key} cancelled"))
    assert count(client, key) == 1


def test_a_late_reply_never_answers_the_next_call(client, key):
    late = {"key": key, "value": random_bytes(MiB), "heed": False}
    with pytest.raises(tw.DeadlineExceededError):
        client.call("hold", late, timeout=0.2)
    client.call("release", {"key": key})
    assert client.call("hold", {"key": key, "value": b"mine"}) == b"mine"


def test_a_method_runs_one_call_at_a_time_and_an_expired_call_never_runs(client, key):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(client.call, "hold", {"key": key})
        eventually(lambda: count(client, key))
        with pytest.raises(tw.DeadlineExceededError):
            client.call("hold", {"key": key}, timeout=0.2)
        client.call("release", {"key": key})
        first.result()
    client.call("hold", {"key": key})
    assert count(client, key) == 2


def test_a_full_queue_is_refused_at_once(client, key):
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.call, "hold_two", {"key": key}) for _ in range(3)]
        eventually(lambda: client.call("queued", {"method": "hold_two"}))
        eventually(lambda: count(client, key) == 2)
        with pytest.raises(tw.ResourceExhaustedError, match="queue is full") as caught:
            client.call("hold_two", {"key": key})
        assert not caught.value.may_have_run
        client.call("release", {"key": key})
    assert [call.result() for call in calls] == [None] * 3


def test_threads_share_a_client(client):
    def work(seed):
        for size in (10, 70_000, 5 * MiB, 30_000) * 5:
            assert np.array_equal(echo(client, random_bytes(size, seed)), random_bytes(size, seed))
        return seed

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


def test_close_cancels_calls_in_flight(client, server, key):
    with ThreadPoolExecutor() as pool, tw.connect(server.address) as other:
        call = pool.submit(client.call, "hold_many", {"key": key})
        eventually(lambda: count(other, key))
        client.close()
        assert isinstance(call.exception(10), tw.CancelledError)
        eventually(lambda: count(other, f"{key} cancelled"))
    client.close()
    with pytest.raises(tw.CancelledError, match="closed"):
        echo(client, 1)


def test_describe(lane):
    with served(lane, max_memory="1 GiB", info={"model": "m"}) as (_, client):
        description = client.describe()
    assert description["info"] == {"model": "m"}
    assert description["limits"]["max_memory"] == 1 << 30
    assert description["versions"]["tensorwire"] == tw.__version__
    methods = description["methods"]
    assert methods["add"]["inputs"] == {"a": {"required": True}, "b": {"required": False}}
    assert (methods["echo"]["doc"], methods["context"]["inputs"]) == ("Returns what it gets.", {})


def test_a_plain_grpc_client_calls_with_inline_tensors(server):
    tensor = pb.Tensor(dtype=pb.DTYPE_UINT8, shape=[5 * MiB], data=b"\7" * 5 * MiB)
    request = pb.Request(method="echo", id="a", inputs=[pb.Value(name="value", tensor=tensor)])
    with grpc.insecure_channel(
        server.address, [("grpc.max_receive_message_length", -1)]
    ) as channel:
        call = channel.unary_unary(
            "/tensorwire.v1.TensorwireService/Call",
            pb.Request.SerializeToString,
            pb.Response.FromString,
        )
        assert call(request) == pb.Response(id="a", outputs=pb.Value(tensor=tensor), last=True)
        with pytest.raises(grpc.RpcError) as caught:
            call(pb.Request(method="nope"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_signature_is_read_through_partials_and_unresolved_annotations():
    def load(name, ctx: "Context | None", folder, **others):  # noqa: F821
        return folder, name, ctx.lane

    with tw.Server(":0") as server, tw.connect(server.address) as client:
        server.method(functools.partial(load, folder="safe"), name="load")
        assert client.call("load", {"name": "a"}) == ("safe", "a", "shm")
        with pytest.raises(tw.InvalidArgumentError, match='takes no input "folder"'):
            client.call("load", {"name": "a", "folder": "other"})


def test_a_stream_is_known_whatever_its_items_are_said_to_be():
    def total(items: tw.Stream["Missing"]): ...  # noqa: F821
    def maybe(items: tw.Stream[int] | None): ...

    with tw.Server(":0") as server, tw.connect(server.address) as client:
        server.method(total), server.method(maybe)
        assert [about["kind"] for about in client.describe()["methods"].values()] == ["duplex"] * 2


def test_a_callable_object_is_read_by_its_call_whatever_else_it_has():
    class Model:
        func = "relu"  # A partial has one of these too.

        def __call__(self, n):
            yield from range(n)

    with tw.Server(":0") as server, tw.connect(server.address) as client:
        server.method(Model(), name="plain")
        server.method(functools.partial(Model(), n=3), name="bound")
        assert {about["kind"] for about in client.describe()["methods"].values()} == {"stream"}
        assert list(client.stream("plain", {"n": 3})) == list(client.stream("bound")) == [0, 1, 2]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_a_deferred_annotation_may_name_what_only_a_type_checker_imports():
    def load(x: torch.Tensor, ctx: Context | None, items: tw.Stream[Missing]):  # noqa: F821
        yield x, ctx.lane, list(items)

    with tw.Server(":0") as server, tw.connect(server.address) as client:
        server.method(load)
        with client.duplex("load", {"x": 1}) as stream:
            stream.done_sending()
            assert list(stream) == [(1, "shm", [])]


def test_an_exception_that_cannot_be_printed_is_still_a_remote_error(lane):
    class Unprintable(Exception):
        def __str__(self):
            return self.forgotten

    def fail():
        raise Unprintable

    with tw.Server(":0") as server, tw.connect(server.address, lane=lane) as client:
        server.method(fail)
        with pytest.raises(tw.RemoteError, match=r"^Unprintable: "):
            client.call("fail")


def test_a_misspelled_option_is_refused_with_those_that_there_are(server):
    with tw.connect(server.address) as client:
        for attempt, right in (
            (lambda: tw.Server(tokn="t"), "token"),
            (lambda: tw.Server().method(print, tokn=2), "concurrency"),
            (lambda: tw.connect(server.address, tokn="t"), "token"),
        ):
            with pytest.raises(TypeError, match=rf"'tokn' \(there are: .*{right}"):
                attempt()
        with pytest.raises(TypeError, match="'timeot'"):
            client.call("context", timeot=1)

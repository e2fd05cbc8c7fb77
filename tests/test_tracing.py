"""Traces, with the real SDK. A process can set it up only once, so each test is a script."""

import json

from .harness import run_script

PRELUDE = """
        import asyncio, json, logging, threading
        from opentelemetry import baggage, context, trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from tests.harness import eventually

        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        tracer = trace.get_tracer("test")
        server = tw.Server(":0").start()
        client = tw.connect(server.address, lane=sys.argv[1])

        @server.method
        def leaf(ctx: tw.Context, value=None):
            return {"user": baggage.get_baggage("user"), **ctx.trace_context}

        def report(count, extra=None):
            eventually(lambda: len(exporter.get_finished_spans()) >= count)
            spans = exporter.get_finished_spans()
            names = {s.context.span_id: f"{s.name}:{s.kind.name[0]}" for s in spans}
            print(json.dumps({
                "traces": len({s.context.trace_id for s in spans}),
                "edges": sorted(
                    f"{names.get(s.parent and s.parent.span_id)}>{names[s.context.span_id]}"
                    for s in spans
                ),
                "spans": {
                    names[s.context.span_id]: {"ok": s.status.is_ok, **s.attributes} for s in spans
                },
                "extra": extra,
            }))
"""


def traced(script, lane):
    return json.loads(run_script(PRELUDE + script, lane))


def test_one_trace_runs_through_nested_calls_and_yields(lane):
    script = """
        @server.method
        def plain():
            yield client.call("leaf")
            with tracer.start_as_current_span("work"):
                yield None
                yield client.call("leaf", {"value": np.ones(100, np.uint8)})

        @server.method
        async def asynchronous():
            yield None
            async with tw.aio.connect(server.address, lane=sys.argv[1]) as other:
                yield await other.call("leaf", {"value": np.ones(100, np.uint8)})

        context.attach(baggage.set_baggage("user", "ada"))
        with tracer.start_as_current_span("root"):
            items = [*client.stream("plain"), *client.stream("asynchronous")]
        report(12, [item["user"] for item in items if item])
    """
    result = traced(script, lane)
    assert (result["traces"], result["extra"]) == (1, ["ada"] * 3)
    assert result["edges"] == [
        "None>root:I",
        "asynchronous:C>asynchronous:S",
        "asynchronous:S>leaf:C",
        *["leaf:C>leaf:S"] * 3,
        "plain:C>plain:S",
        "plain:S>leaf:C",
        "plain:S>work:I",
        "root:I>asynchronous:C",
        "root:I>plain:C",
        "work:I>leaf:C",
    ]
    caller, server = result["spans"]["leaf:C"], result["spans"]["leaf:S"]
    assert caller["tensorwire.bytes_sent"] == server["tensorwire.bytes_received"] == 100
    for span in (caller, server):
        assert (span["rpc.method"], span["tensorwire.lane"], span["ok"]) == ("leaf", lane, True)


def test_both_spans_carry_the_time_queued_and_the_error(lane):
    script = """
        go = threading.Event()

        @server.method
        def slow(fail):
            go.wait()
            if fail:
                raise tw.NotFoundError("no")

        first = client.submit("slow", {"fail": False})
        eventually(lambda: server._service.find("slow").gate._running)
        second = client.submit("slow", {"fail": True})
        eventually(lambda: server._service.find("slow").gate.waiting)
        go.set()
        first.result(), second.exception()
        spans = [s for s in exporter.get_finished_spans() if not s.status.is_ok]
        report(4, [dict(s.attributes) for s in spans])
    """
    server, caller = traced(script, lane)["extra"]
    assert server["tensorwire.queued_seconds"] == caller["tensorwire.queued_seconds"] > 0
    assert server["error.type"] == caller["error.type"] == "NotFoundError"


def test_each_span_of_an_abandoned_stream_ends_once_and_nothing_is_logged(lane):
    script = """
        started = threading.Semaphore(0)

        @server.method
        def endless():
            started.release()
            while True:
                yield time.sleep(0.001)

        stream = client.stream("endless")
        started.acquire()
        del stream
        stream = client.stream("endless")
        next(stream)
        threading.Timer(0.05, stream.close).start()
        try:
            list(stream)
        except tw.CancelledError:
            stream.close()
        eventually(lambda: not server._service.calls)
        report(4)
    """
    assert traced(script, lane)["edges"] == ["None>endless:C"] * 2 + ["endless:C>endless:S"] * 2


def test_the_header_of_a_plain_grpc_caller_counts():
    script = """
        import grpc
        from tensorwire.protos import tensorwire_pb2 as pb
        call = grpc.insecure_channel(server.address).unary_unary(
            "/tensorwire.v1.TensorwireService/Call", None, pb.Response.FromString
        )
        headers = [("traceparent", f"00-{'a' * 32}-{'b' * 16}-01"), ("tracestate", "k=v")]
        reply = call(pb.Request(method="leaf").SerializeToString(), metadata=headers)
        (span,) = exporter.get_finished_spans()
        seen = {item.name: item.text for item in reply.outputs.mapping.items}
        report(1, [f"{span.parent.span_id:x}", seen["traceparent"][3:35], seen["tracestate"]])
    """
    assert traced(script, "auto")["extra"] == ["b" * 16, "a" * 32, "k=v"]


def test_a_server_without_an_sdk_passes_the_context_on(server, lane):
    script = f"""
        inputs = {{"address": server.address, "method": "leaf", "inputs": {{}}}}
        tw.connect("{server.address}", lane=sys.argv[1]).call("forward", inputs)
        report(2)
    """
    assert traced(script, lane)["edges"] == ["None>forward:C", "forward:C>leaf:S"]


def test_without_tracing_nothing_of_it_is_imported():
    script = """
        with tw.Server(":0") as server:
            tw.connect(server.address).describe()
        print("opentelemetry.trace" in sys.modules)
    """
    assert run_script(script) == "False"

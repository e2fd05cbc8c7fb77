"""A client, a pre-processing stage and a model in three processes, and one trace through them.

pip install opentelemetry-sdk
python examples/traced_pipeline.py
"""

import multiprocessing

import numpy as np
import tensorwire as tw
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider


class Collect(SpanProcessor):
    """In production this is an exporter to your tracing system."""

    def __init__(self, spans):
        self.spans = spans

    def on_end(self, span):
        parent = span.parent and span.parent.span_id
        self.spans.put((parent, span.context.span_id, span.name, span.kind, dict(span.attributes)))


def set_up_tracing(spans):
    provider = TracerProvider()
    provider.add_span_processor(Collect(spans))
    trace.set_tracer_provider(provider)


def stage(spans, pipe, next_stage):
    set_up_tracing(spans)
    server = tw.Server("127.0.0.1:0")
    if next_stage is None:
        server.method(lambda images: images.mean(axis=(1, 2, 3)), name="score")
    else:
        model = tw.connect(next_stage)

        @server.method
        def preprocess(images):  # The nested call inherits the trace and the deadline.
            return model.call("score", {"images": images.astype(np.float32) / 255})

    with server:
        pipe.send(server.address)
        pipe.poll(None)


def show(spans, parent=None, depth=0):
    for _, own, name, kind, attributes in (span for span in spans if span[0] == parent):
        lane, size = attributes["tensorwire.lane"], attributes["tensorwire.bytes_sent"]
        print(f"{'  ' * depth}{name} ({kind.name.lower()}): {size} bytes sent by {lane}")
        show(spans, own, depth + 1)


def main():
    processes = multiprocessing.get_context("spawn")
    spans, pipes, address = processes.SimpleQueue(), [], None
    for _ in range(2):
        ours, theirs = processes.Pipe()
        processes.Process(target=stage, args=(spans, theirs, address)).start()
        pipes.append(ours)
        address = ours.recv()
    set_up_tracing(spans)
    with tw.connect(address) as client:
        images = np.full((2, 224, 224, 3), 51, np.uint8)
        print(client.call("preprocess", {"images": images}, timeout=10).round(2))
    show([spans.get() for _ in range(4)])
    for pipe in pipes:
        pipe.close()


if __name__ == "__main__":
    main()

"""Methods that declare their tensors, beside those of the basic app."""

import numpy as np
import tensorwire as tw

from . import basic

ROWS = ("float32", [-1, 3])


def register(server):
    basic.register(server)

    @server.method(
        inputs={"x": ROWS, "bias": (np.float32, [3])},
        outputs={"y": ROWS, "total": ("float32", [])},
    )
    def scale(x, bias=0, factor=2):
        y = x * np.float32(factor) + bias
        return {"y": y, "total": y.sum()}

    @server.method(inputs={"x": ("float32", [4])}, outputs={"y": ("float32", [4])})
    def negate(x):
        return -x

    @server.method(inputs={"x": ("int32", [2])}, outputs={"y": ("int32", [None])})
    def each(x):
        for index in range(len(x)):
            yield {"y": x[index : index + 1]}

    @server.method(inputs={"words": ("text", [-1])})
    def shout(words):
        return {"words": np.array([word.upper() for word in words], object)}

    @server.method(outputs={"a": ROWS, "b": ROWS})
    def promise(value):
        return value

    @server.method(inputs={"x": ("bfloat16", [2])}, framework="tensor")
    def open_ended(**inputs):
        return len(inputs)

    @server.method(outputs={"y": ROWS})
    def lend_rows(columns, ctx: tw.Context):
        loan = ctx.loan((10_000, columns), "float32")
        loan.array[...] = 1
        return {"y": loan}

    @server.method
    def odd(kind):
        return {
            "nested": {"a": {"b": 1}},
            "list": [1, 2],
            "none": {"a": None},
            "complex": {"a": np.zeros(2, np.complex64)},
            "huge": {"a": 1 << 63},
            "scalars": {"n": 3, "x": 0.5, "yes": True, "word": "é", "raw": b"\xff\0"},
        }[kind]

    @server.method
    def about(ctx: tw.Context):
        return {
            "id": ctx.request_id,
            "metadata": repr(sorted(ctx.metadata.items())),
            "trace": ctx.trace_context.get("traceparent", ""),
            "limited": ctx.time_remaining() is not None,
        }

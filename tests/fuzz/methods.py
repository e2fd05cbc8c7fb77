"""A service with no sockets, whose handlers check what they are given."""

import tensorwire as tw
from tensorwire.server.method import Method
from tensorwire.server.service import Service

from .oracle import check_value
from .wire import MAX_MEMORY


def echo(ctx: tw.Context, **inputs):
    check_value([inputs, ctx.request_id, ctx.metadata, ctx.outputs, ctx.trace_context])
    return inputs


def scale(x, words=None, factor=2):
    check_value([x, words, factor])
    return x


def each(**inputs):
    yield from (inputs, inputs)


def talk(items: tw.Stream):
    for item in items:
        check_value(item)
        yield item


def service():
    made = Service()
    made.budget.limit = MAX_MEMORY
    rows = "float32", [-1, 3]
    declared = {"inputs": {"x": rows, "words": ("text", [-1, -1])}, "outputs": {"y": rows}}
    for function, options in ((echo, {}), (scale, declared), (each, {}), (talk, {})):
        made.add(Method.from_options(function, options))
    return made

"""The basic methods, and some that tell one process from another."""

import os
import time

import tensorwire as tw

from . import basic


def register(server):
    basic.register(server)

    @server.method(concurrency=64)
    def who(ctx: tw.Context):
        return os.getpid(), ctx.lane

    @server.method(concurrency=64)
    def work(journal, number, value, seconds=0.002):
        """Notes in a file that it ran, so that the note outlasts the process."""
        with open(journal, "a") as file:
            file.write(f"{number}\n")
        time.sleep(seconds)
        return os.getpid(), int(value[-1])

    @server.method(concurrency=64)
    def pids(items: tw.Stream):
        for _ in items:
            yield os.getpid()


def make(**settings):
    if os.path.exists(os.environ.get("BROKEN_IF", "")):
        os._exit(3)
    server = tw.Server("127.0.0.1:0", **settings)
    register(server)
    return server


def with_store():
    return make(store=tw.Store("1MiB"))

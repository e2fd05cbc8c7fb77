"""Streams, each as a plain and as an async handler. The names of the latter end in _async."""

import asyncio
import itertools
import time

import numpy as np
import tensorwire as tw


def register(server, counts):
    tasks = []

    @server.method
    def numbers(key="", n=None, size=0, fail=False, pause=0):
        buffer = np.empty(size, np.uint8)
        try:
            for index in itertools.islice(itertools.count(), n):
                counts[key] += 1
                buffer[:] = index % 256  # It is ours again once we resume.
                yield {"index": index, "data": buffer}
                time.sleep(pause)
            if fail:
                raise ValueError("after the items")
        finally:
            counts[f"{key} ended"] += 1

    @server.method
    async def numbers_async(key="", n=None, size=0, fail=False, pause=0):
        items = numbers(key, n, size, fail)
        try:
            for item in items:
                yield item
                await asyncio.sleep(pause)
        finally:
            items.close()

    @server.method
    def totals(items: tw.Stream, key="", start=0):
        try:
            for item in items:
                counts[key] += 1
                start = start + item
                yield start
            yield "done"
        finally:
            counts[f"{key} ended"] += 1

    @server.method
    async def totals_async(items: tw.Stream, key="", start=0):
        try:
            async for item in items:
                counts[key] += 1
                start = start + item
                yield start
            yield "done"
        finally:
            counts[f"{key} ended"] += 1

    @server.method
    def sizes(items: tw.Stream, key, ctx: tw.Context):
        """Reads nothing until `key` is counted, and returns one value."""
        while not counts[key] and not ctx.cancelled:
            time.sleep(0.01)
        return [int(item[-1]) for item in items]

    @server.method
    async def ticks_async(items: tw.Stream):
        """Its wait for an item is cancelled again and again."""
        while True:
            try:
                async with asyncio.timeout(0.002):
                    item = await anext(items)
            except TimeoutError:
                continue
            except StopAsyncIteration:
                return
            yield item

    @server.method
    async def patient_async(items: "tw.Stream[int]"):
        while True:
            yield await asyncio.wait_for(anext(items), 100)

    @server.method
    async def leave_a_task_async(address, key):
        async def later():
            await asyncio.sleep(0.5)
            async with tw.aio.connect(address) as client:
                counts[key] = await client.call("echo", {"value": 7})

        tasks.append(asyncio.create_task(later()))

    @server.method(concurrency=64)
    async def nap_async(key, seconds, value=None):
        counts[key] += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            counts[f"{key} ended"] += 1
        return value

    @server.method
    async def fail_async():
        raise SystemExit("from a task")

    @server.method(concurrency=64)
    def relay(address, key):
        """Nested calls on both sides of a yield."""
        with tw.connect(address) as client:
            yield client.call("context")
            yield client.call("context")
            client.call("hold_many", {"key": key})

"""Methods for the command's tests. `server` is for `tensorwire serve`."""

import time

import numpy as np
import tensorwire as tw

NASTY = "[bold]x[/bold] \x1b[31mred\x1b]0;title\x07 :smile:"


def register(server):
    ran = []

    @server.method
    def inputs(**inputs):
        ran.append("inputs")
        return inputs

    @server.method
    def top(x, k=1):
        """The k largest."""
        return {"values": np.sort(x)[::-1][:k], "about": {"k": k, "labels": ["é", "b"]}}

    @server.method
    def frames(n, fail=False, pause=0):
        for index in range(n):
            yield {"frame": np.full(3, index, np.int16)}
            time.sleep(pause)
        if fail:
            raise ValueError("no more frames")

    @server.method
    def doubled(items: tw.Stream):
        for item in items:
            yield 2 * item

    def nasty(fail=False):
        if fail:
            raise ValueError(f"{NASTY}\nsecond line")
        return {NASTY: NASTY}

    nasty.__doc__ = NASTY
    server.method(nasty)

    @server.method
    def runs():
        return len(ran)


server = tw.Server("127.0.0.1:0", max_memory="3GiB", info={"model": "demo"})
register(server)

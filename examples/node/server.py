"""The server that client.js calls: python server.py [ADDRESS]"""

import sys

import numpy as np
import tensorwire as tw

server = tw.Server(*sys.argv[1:], store=tw.Store("64MiB"))


@server.method
def scale(x, factor=2.0):
    return {"y": x * np.float32(factor)}


@server.method
def words(text):
    yield from text.split()


print(server.start().address, flush=True)
server.serve()

"""python -m tests.apps APP ADDRESS SETTINGS: prints its address, and serves until stdin ends."""

import gc
import importlib
import json
import sys
import threading

import tensorwire as tw

app, address, settings = sys.argv[1:]
module = importlib.import_module(f".{app}", __package__)
settings = json.loads(settings)
if "tls" in settings:
    settings["tls"] = tw.TLS(*settings["tls"])
if "store" in settings:
    settings["store"] = tw.Store(*settings["store"])
server = tw.Server(address, **settings)
module.register(server)
gc.disable()  # Memory must come back without it.
server.start()
print(server.address, flush=True)
threading.Thread(target=lambda: (sys.stdin.readline(), server.stop()), daemon=True).start()
server.serve()

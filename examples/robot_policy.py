"""A policy server that keeps state for each robot, and two robots that use it at 50 Hz.

python examples/robot_policy.py
"""

import multiprocessing
import time
from collections import deque

import numpy as np
import tensorwire as tw

server = tw.Server("127.0.0.1:0")


@server.method
def policy(observations: tw.Stream, horizon=3):
    history = deque(maxlen=horizon)  # A local, so each robot has its own.
    for observation in observations:
        history.append(observation["state"])
        brightness = np.mean([frame[::16, ::16].mean() for frame in observation["cameras"]])
        yield {"action": np.mean(history, axis=0), "brightness": float(brightness)}


def robot(address, number, steps=25):
    cameras = [np.full((224, 224, 3), 10 * number, np.uint8) for _ in range(4)]
    with tw.connect(address) as client, client.duplex("policy", {"horizon": 3}) as stream:
        for step in range(steps):
            state = np.full(7, 100 * number + step, np.float32)
            stream.send({"cameras": cameras, "state": state, "prompt": "pick up the cup"})
            reply = stream.recv(timeout=5)
            time.sleep(0.02)
        return f"robot {number} by {client.lane}: action {reply['action'][0]:.0f}"


if __name__ == "__main__":
    with server, multiprocessing.get_context("spawn").Pool(2) as robots:
        print(*robots.starmap(robot, [(server.address, 1), (server.address, 2)]), sep="\n")

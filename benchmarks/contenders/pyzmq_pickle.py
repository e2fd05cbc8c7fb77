"""pyzmq with pickle, as `send_pyobj` does it, but with large arrays in frames of their own."""

import pickle
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import zmq

from ..workloads import Payload, Workload
from . import Call, pyzmq

_OWN_FRAME = 1 << 16


def serve(workload: Workload, transport: str) -> AbstractContextManager[str]:
    return pyzmq.serving(workload, transport, partial(_send, workload.reply), _receive)


def connect(address: str, workload: Workload, transport: str) -> AbstractContextManager[Call]:
    return pyzmq.calling(address, workload, partial(_send, workload.request), _receive)


def _send(payload: Payload, socket: zmq.Socket, value: Any) -> None:
    frames: list[Any] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool | None:
        return len(buffer.raw()) < _OWN_FRAME or frames.append(buffer)

    data = pickle.dumps(payload.for_pickle(value), 5, buffer_callback=in_band)
    socket.send_multipart([data, *frames], copy=False)


def _receive(socket: zmq.Socket, payload: Payload) -> Any:
    data, *frames = socket.recv_multipart(copy=False)
    return payload.from_pickle(pickle.loads(data, buffers=frames))

"""pyzmq: REQ and REP sockets, and a frame for each tensor with `copy=False`.

As its docs advise for arrays, a JSON frame with the shape and dtype goes first. Without that
`header`, it moves only bytes, whose meaning both sides must know beforehand.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from threading import Thread
from typing import Any

import numpy as np
import zmq

from ..values import SCALARS, as_numpy, convert, split
from ..workloads import Handler, Named, Payload, Workload
from . import Call

_ENDPOINTS = {"ipc": "ipc://*", "tcp": "tcp://127.0.0.1:*"}
_MORE = int(zmq.SNDMORE)


Send = Callable[[zmq.Socket, Any], None]
Receive = Callable[[zmq.Socket, Payload], Any]


def serve(workload: Workload, transport: str, header: bool = True) -> AbstractContextManager[str]:
    return serving(workload, transport, *_codec(header))


def connect(
    address: str, workload: Workload, transport: str, header: bool = True
) -> AbstractContextManager[Call]:
    return calling(address, workload, *_codec(header))


def _codec(header: bool) -> tuple[Send, Receive]:
    if header:
        return send, receive
    return partial(send, header=False), partial(receive, header=False)


@contextmanager
def serving(workload: Workload, transport: str, send: Send, receive: Receive) -> Iterator[str]:
    handler = Handler(workload)
    context = zmq.Context()
    socket = context.socket(zmq.REP)
    socket.linger = 0
    socket.bind(_ENDPOINTS[transport])
    address = socket.last_endpoint.decode()

    def answer() -> None:
        with socket, suppress(zmq.ContextTerminated):
            while True:
                send(socket, handler(receive(socket, workload.request)))

    Thread(target=answer, daemon=True).start()
    try:
        yield address
    finally:
        context.term()


@contextmanager
def calling(address: str, workload: Workload, send: Send, receive: Receive) -> Iterator[Call]:
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.linger = 0
        socket.immediate = True  # Writable only once connected.
        socket.connect(address)
        socket.poll(flags=zmq.POLLOUT)

        def call(value: Any) -> Any:
            send(socket, value)
            return receive(socket, workload.reply)

        yield call


def send(socket: zmq.Socket, value: Any, header: bool = True) -> None:
    if isinstance(value, dict):
        arrays = convert(value, "numpy")
        frames = split(arrays)
        if header:
            layouts = {k: a if isinstance(a, SCALARS) else layout_of(a) for k, a in arrays.items()}
            frames.insert(0, json.dumps(layouts).encode())
        socket.send_multipart(frames, copy=False)
        return
    # send_json and send_multipart each cost several µs more.
    array = as_numpy(value)
    if header:
        socket.send(json.dumps(layout_of(array)).encode(), _MORE)
    socket.send(array.ravel(), copy=False)


def receive(socket: zmq.Socket, payload: Payload, header: bool = True) -> Any:
    layout = json.loads(socket.recv()) if header else None
    if isinstance(payload, Named):
        frames = socket.recv_multipart(copy=False)
        if not header:
            return payload.assemble(frames)
        rest = iter(frames)
        value = {
            k: v if isinstance(v, SCALARS) else np.ndarray(*v, next(rest))
            for k, v in layout.items()
        }
        return convert(value, payload.framework)
    frame = socket.recv(copy=False)
    return (
        convert(np.ndarray(*layout, frame), payload.framework) if header else payload.unpack(frame)
    )


def layout_of(array: np.ndarray) -> tuple[tuple[int, ...], str]:
    return array.shape, array.dtype.str

"""Arrow Flight: one open `DoExchange`. A value is a row, with a column for each tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import flight

from ..values import split
from ..workloads import Handler, Payload, Workload
from . import Call


class _Sender:
    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._schema = None

    def send(self, value: Any) -> None:
        columns = [_column(part) for part in split(value)]
        if self._schema is None:
            self._schema = pa.schema((str(i), c.type) for i, c in enumerate(columns))
            self._writer.begin(self._schema)
        self._writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=self._schema))


class _Server(flight.FlightServerBase):
    def __init__(self, workload: Workload) -> None:
        super().__init__("grpc://127.0.0.1:0")
        self._request = workload.request
        self._handler = Handler(workload)

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        sender = _Sender(writer)
        for chunk in reader:
            sender.send(self._handler(_value(chunk, self._request)))


@contextmanager
def serve(workload: Workload) -> Iterator[str]:
    with _Server(workload) as server:
        yield f"grpc://127.0.0.1:{server.port}"


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[Call]:
    with flight.connect(address) as client:
        client.wait_for_available()
        writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(b"exchange"))
        sender = _Sender(writer)

        def call(value: Any) -> Any:
            sender.send(value)
            return _value(reader.read_chunk(), workload.reply)

        with writer:
            yield call


def _column(data: np.ndarray) -> pa.Array:
    """One binary cell around `data`, without a copy."""
    offsets = pa.py_buffer(np.array([0, data.nbytes], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def _value(chunk: Any, payload: Payload) -> Any:
    return payload.assemble([column[0].as_buffer() for column in chunk.data.columns])

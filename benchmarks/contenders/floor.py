"""No transport: one thread copies the request and the reply into memory that it reuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..values import as_numpy, convert
from ..workloads import Handler, Payload, Workload
from . import Call


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[Call]:
    handler, there, back = Handler(workload), _copier(workload.request), _copier(workload.reply)
    yield lambda value: back(handler(there(value)))


def _copier(payload: Payload) -> Call:
    spare = np.empty(payload.nbytes + 64, np.uint8)
    memory = spare[-spare.ctypes.data % 64 :]  # JAX would copy an unaligned array again.
    tensors = convert(payload.unpack(memory), "numpy")

    def copy(value: Any) -> Any:
        if isinstance(value, dict):
            for name, tensor in value.items():
                tensors[name][...] = as_numpy(tensor)
            return convert(tensors, payload.framework)
        array = as_numpy(value)
        target = np.ndarray(array.shape, array.dtype, memory)
        target[...] = array
        return convert(target, payload.framework)

    return copy

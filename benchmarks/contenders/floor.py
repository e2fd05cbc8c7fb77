"""No transport: one thread copies the request and the reply into memory that it reuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..values import as_numpy, convert, copy_into, tensors_of
from ..workloads import Handler, Payload, Workload
from . import Call


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[Call]:
    handler, there, back = Handler(workload), _copier(workload.request), _copier(workload.reply)
    yield lambda value: back(handler(there(value)))


def _copier(payload: Payload) -> Call:
    if payload.framework == "cuda":
        return _device_copier(payload)
    spare = np.empty(payload.nbytes + 64, np.uint8)
    memory = spare[-spare.ctypes.data % 64 :]  # JAX would copy an unaligned array again.
    tensors = convert(payload.unpack(memory), "numpy")

    def copy(value: Any) -> Any:
        if isinstance(value, dict):
            copy_into(tensors, value)
            return convert(value | tensors, payload.framework)
        array = as_numpy(value)
        target = np.ndarray(array.shape, array.dtype, memory)
        target[...] = array
        return convert(target, payload.framework)

    return copy


def _device_copier(payload: Payload) -> Call:
    import torch

    target = payload.unpack(np.zeros(payload.nbytes, np.uint8))
    tensors = tensors_of(target)

    def copy(value: Any) -> Any:
        if len(tensors) == 1:
            tensors[0].copy_(*tensors_of(value))
        else:
            torch._foreach_copy_(tensors, tensors_of(value))  # A few launches, not one a tensor.
        return target

    return copy

"""What is done to a value: a tensor of any framework, or a dict of them."""

import sys
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

PAGE = 4096


def as_numpy(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    return tensor.numpy() if hasattr(tensor, "numpy") else np.asarray(tensor)


def convert(value: Any, framework: str) -> Any:
    """The same value in `framework`, without a copy where that allows it."""
    if isinstance(value, dict):
        return {name: convert(tensor, framework) for name, tensor in value.items()}
    if framework == "numpy":
        return as_numpy(value)
    if framework not in sys.modules:
        __import__(framework)
    module = sys.modules[framework]
    if framework == "torch":
        return value if module.is_tensor(value) else module.from_numpy(as_numpy(value))
    return module.device_put(as_numpy(value))


def split(value: Any) -> list[np.ndarray]:
    """The bytes of each tensor, copied only if it is strided."""
    tensors = value.values() if isinstance(value, dict) else (value,)
    return [as_numpy(tensor).ravel().view(np.uint8) for tensor in tensors]


def touch(value: Any) -> bytes:
    """Read a byte of every page. Every contender pays for this, so it is kept cheap."""
    if isinstance(value, dict):
        return b"".join(map(touch, value.values()))
    array = as_numpy(value)
    return array.ravel()[:: PAGE // array.itemsize].tobytes()


def drain(items: Iterable[Any], count: int) -> Any:
    """Read a byte of every page of each item, and return the last. They must all be alike."""
    pages = [touch(last := item) for item in items]
    if pages != pages[:1] * count:
        raise ValueError(f"a stream of {count} equal items did not arrive as it was sent")
    return last


def checksum(value: Any) -> int:
    crc = 0
    for part in split(value):
        crc = zlib.crc32(part, crc)
    return crc

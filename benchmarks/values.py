"""What is done to a value: a tensor of any framework, or a dict of them.

A dict may also hold strings and floats. The framework "cuda" is PyTorch on the GPU, and
"objects" is any sequence of Python objects.
"""

import sys
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

PAGE = 4096
SCALARS = (str, float)


def as_numpy(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    if not hasattr(tensor, "numpy"):
        return np.asarray(tensor)
    return (tensor.cpu() if tensor.is_cuda else tensor).numpy()


def convert(value: Any, framework: str) -> Any:
    """The same value in `framework`, without a copy where that allows it."""
    if framework == "objects":
        return value
    if isinstance(value, dict):
        return {
            name: item if isinstance(item, SCALARS) else convert(item, framework)
            for name, item in value.items()
        }
    if framework == "numpy":
        return as_numpy(value)
    if framework == "cuda":
        return convert(value, "torch").cuda()
    if framework not in sys.modules:
        __import__(framework)
    module = sys.modules[framework]
    if framework == "torch":
        return value if module.is_tensor(value) else module.from_numpy(as_numpy(value))
    return module.device_put(as_numpy(value))


def split(value: Any) -> list[np.ndarray]:
    """The bytes of each tensor, copied only if it is strided."""
    return [as_numpy(tensor).ravel().view(np.uint8) for tensor in tensors_of(value)]


def tensors_of(value: Any) -> list[Any]:
    if not isinstance(value, dict):
        return [value]
    return [item for item in value.values() if not isinstance(item, SCALARS)]


def blank_like(value: dict[str, Any]) -> dict[str, Any]:
    """A model to load `value` into: the same NumPy or torch tensors, but zero."""
    return {
        name: np.zeros_like(tensor) if isinstance(tensor, np.ndarray) else tensor.clone().zero_()
        for name, tensor in value.items()
    }


def copy_into(model: dict[str, Any], value: dict[str, Any]) -> None:
    for name, tensor in model.items():
        if isinstance(tensor, np.ndarray):
            np.copyto(tensor, as_numpy(value[name]))
        else:
            tensor.copy_(value[name])


def touch(value: Any) -> bytes:
    """Read a byte of every page. Every contender pays for this, so it is kept cheap."""
    if isinstance(value, dict):
        return b"".join(
            [
                repr(item).encode() if isinstance(item, SCALARS) else touch(item)
                for item in value.values()
            ]
        )
    array = as_numpy(value)
    return array.ravel()[:: PAGE // array.itemsize].tobytes()


def peek(value: Any) -> bytes:
    """Read the last byte. On a GPU, which has no pages to fault in, this waits for the data."""
    last = next(reversed(value.values())) if isinstance(value, dict) else value
    return bytes([int(last[-1])])


def glance(value: Any) -> bytes:
    """Read the length and the last item of a sequence of Python objects, which has no pages."""
    return repr((len(value), value[-1])).encode()


def drain(items: Iterable[Any], count: int) -> Any:
    """Read a byte of every page of each item, and return the last. They must all be alike."""
    pages = [touch(last := item) for item in items]
    if pages != pages[:1] * count:
        raise ValueError(f"a stream of {count} equal items did not arrive as it was sent")
    return last


def checksum(value: Any) -> int:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return zlib.crc32(repr(list(value)).encode())
    crc = 0
    for part in split(value):
        crc = zlib.crc32(part, crc)
    return crc

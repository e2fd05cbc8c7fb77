"""Safetensors files, mapped for reading and laid out for writing.

The safetensors package checks the header. Its readers would copy each tensor, and its writer
cannot be interrupted or report progress.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors

from ..transport.dtypes import BY_NAME, Array

_CODES = {
    "bool": "BOOL",
    **{
        f"{kind}int{bits}": f"{kind.upper() or 'I'}{bits}"
        for kind in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_NAMES = {code: name for name, code in _CODES.items()}
METADATA = "__metadata__"
MAX_HEADER = 100_000_000  # The safetensors package reads no file with a longer one.


def holds(array: Array) -> bool:
    return array.dtype.name in _CODES


def load(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """Views of the mapped file, in the order of its header, and its metadata.

    EOFError says that the file is truncated or damaged.
    """
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise EOFError(error) from None
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    metadata = header.pop(METADATA, None) or {}
    tensors: dict[str, Array] = {}
    for name, entry in header.items():
        if not isinstance(entry, dict) or not isinstance(entry["dtype"], str):
            raise EOFError(f"{name!r} is not described as the format says")  # Its parser is lax.
        if entry["dtype"] not in _NAMES:
            raise ValueError(f"{name!r} has the dtype {entry['dtype']}, which tensorwire lacks")
        dtype = BY_NAME[_NAMES[entry["dtype"]]].numpy
        offset, shape = start + entry["data_offsets"][0], entry["shape"]
        tensors[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
    return tensors, metadata


def lay_out(tensors: Mapping[str, Array]) -> tuple[bytes, list[Array]]:
    """The header, and the tensors in the order in which their bytes follow it."""
    order = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # So that each is aligned.
    # Hugging Face's loaders ask for a format, and "pt" is plain row-major.
    entries: dict[str, object] = {METADATA: {"format": "pt"}, **dict.fromkeys(tensors)}
    offset = 0
    for name in order:
        array = tensors[name]
        span = [offset, offset := offset + array.nbytes]
        entries[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": span,
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, [tensors[name] for name in order]

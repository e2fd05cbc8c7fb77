"""What is sent and what comes back. Triton's handler imports this under NumPy 1."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .model import Model
from .objects import OBJECTS
from .values import SCALARS, checksum, convert, glance, peek, touch

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_ROW = 1024
_VARIANTS = 1009  # Far more than a cache of message structures holds.


@dataclass
class Payload:
    """A recipe for the values that go one way, which each process builds for itself.

    Peers that carry only bytes are spared sending names, dtypes and shapes: `assemble` and
    `unpack` know them.
    """

    nbytes: int
    seed: int
    framework: str = "numpy"

    def arrays(self) -> list[Any]:
        return [self._random(self.nbytes)]

    def values(self) -> list[Any]:
        """Call number i carries value i, modulo their count."""
        return [convert(value, self.framework) for value in self.arrays()]

    @property
    def read(self) -> Callable[[Any], bytes]:
        """How the receiver reads a value."""
        return {"cuda": peek, "objects": glance}.get(self.framework, touch)

    @cached_property
    def expected(self) -> list[tuple[bytes, int]]:
        """The page bytes and checksum of each value. Once computed, they are pickled along."""
        return [(self.read(value), checksum(value)) for value in self.arrays()]

    def assemble(self, buffers: Sequence[Any]) -> Any:
        """The value, from a buffer for each tensor."""
        return self.unpack(buffers[0])

    def unpack(self, buffer: Any) -> Any:
        """The value, from one buffer with its tensors end to end."""
        return convert(np.frombuffer(buffer, np.uint8), self.framework)

    def for_pickle(self, value: Any, framework: str = "numpy") -> Any:
        """The pickling of torch and JAX is many times slower than NumPy's."""
        return convert(value, framework) if self.framework in ("torch", "jax") else value

    def from_pickle(self, value: Any) -> Any:
        return self.for_pickle(value, self.framework)

    def _random(self, nbytes: int) -> np.ndarray:
        return np.random.SFC64(self.seed).random_raw(nbytes // 8 + 1).view(np.uint8)[:nbytes]


class Strided(Payload):
    """The left half of a matrix, like a crop of an image."""

    def arrays(self) -> list[Any]:
        return [self._random(2 * self.nbytes).reshape(-1, 2 * _ROW)[:, :_ROW]]


class Transposed(Strided):
    """An image with its channels moved to the front, but not in memory."""

    def arrays(self) -> list[Any]:
        return [self._random(self.nbytes).reshape(-1, _ROW // 4, 4).transpose(2, 0, 1)]


class Objects(Payload):
    def __init__(self, name: str) -> None:
        super().__init__(0, 0, "objects")
        self.name = name

    def arrays(self) -> list[Any]:
        return OBJECTS[self.name]()


class Varying(Payload):
    """Another size on every call, from a third of `nbytes` to all of it."""

    def arrays(self) -> list[Any]:
        whole = self._random(self.nbytes)
        sizes = np.linspace(self.nbytes // 3, self.nbytes, _VARIANTS, dtype=int)
        return [whole[:size] for size in np.random.RandomState(0).permutation(sizes)]


class Named(Payload):
    """Dicts of tensors. Their layout and size are known once the arrays have been made."""

    def __init__(self, framework: str) -> None:
        super().__init__(0, 0, framework)
        self.layout: list[tuple[str, str, tuple[int, ...], int]] = []

    def arrays(self) -> list[Any]:
        values = self._dicts()
        self.layout = [
            (name, item.dtype.str, item.shape, item.nbytes)
            for name, item in values[0].items()
            if not isinstance(item, SCALARS)
        ]
        self.nbytes = sum(nbytes for *_, nbytes in self.layout)
        return values

    def assemble(self, buffers: Sequence[Any]) -> Any:
        pairs = zip(self.layout, buffers, strict=True)
        arrays = {name: np.ndarray(shape, dtype, data) for (name, dtype, shape, _), data in pairs}
        return convert(arrays, self.framework)

    def unpack(self, buffer: Any) -> Any:
        view, start, buffers = memoryview(buffer), 0, []
        for *_, nbytes in self.layout:
            buffers.append(view[start : start + nbytes])
            start += nbytes
        return self.assemble(buffers)

    def _dicts(self) -> list[dict[str, Any]]:
        raise NotImplementedError


class Weights(Named):
    """ResNet-50's 320 tensors, in one or more versions. Making the recipe downloads them."""

    def __init__(self, framework: str, versions: int = 1) -> None:
        super().__init__(framework)
        self.path = _weights_file()
        self.versions = versions

    def _dicts(self) -> list[dict[str, Any]]:
        from safetensors.numpy import load_file

        # Wider types first, so that tensors packed end to end stay aligned.
        tensors = sorted(load_file(self.path).items(), key=lambda t: (-t[1].itemsize, t[0]))
        return [
            {name: np.asarray(array + step) for name, array in tensors}
            for step in range(self.versions)
        ]


class Layers(Named):
    """Many tensors of one size."""

    def __init__(self, count: int, each: int, framework: str) -> None:
        super().__init__(framework)
        self.shape = count, each

    def _dicts(self) -> list[dict[str, Any]]:
        rows = self._random(math.prod(self.shape)).reshape(self.shape)
        return [{f"layers.{index}.weight": row.copy() for index, row in enumerate(rows)}]


class Observation(Named):
    """What a robot sends: its state, four camera frames, a prompt, and an ever new timestamp."""

    def _dicts(self) -> list[dict[str, Any]]:
        frames = self._random(4 * 224 * 224 * 3).reshape(4, 224, 224, 3)
        value: dict[str, Any] = {"state": np.linspace(-1, 1, 14, dtype=np.float32)}
        value |= {f"camera{index}": frame.copy() for index, frame in enumerate(frames)}
        value["prompt"] = "put the red block in the left bin"
        return [value | {"timestamp": 1.7e9 + tick / 50} for tick in range(_VARIANTS)]


@dataclass
class Workload:
    name: str
    request: Payload
    reply: Payload
    checked_call: int = 1  # The handler checks all of this request, so it is never timed.
    model: Model | None = None  # The handler runs it on every call.

    @property
    def framework(self) -> str:
        return self.request.framework

    def prepare(self) -> None:
        """Compute what should arrive here, once, and not in every process."""
        _ = self.request.expected, self.reply.expected


class Handler:
    """The work of every contender's handler."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._replies = workload.reply.values()
        self._read = workload.request.read
        self._calls = 0

    def __call__(self, value: Any) -> Any:
        call, expected = self._calls, self._workload.request.expected
        self._calls += 1
        if self._workload.model is not None:
            self._workload.model.run()
        pages, crc = expected[call % len(expected)]
        if self._read(value) != pages or (
            call == self._workload.checked_call and checksum(value) != crc
        ):
            # Not every peer carries exceptions; a wrong reply always fails the caller's check.
            return convert(np.zeros(1, np.uint8), self._workload.reply.framework)
        return self._replies[call % len(self._replies)]


def receipt(framework: str = "numpy") -> Payload:
    """What goes the other way when a value is moved one way. It is never on a GPU."""
    return Payload(8, seed=3, framework="numpy" if framework == "cuda" else framework)


def parse(name: str) -> Workload:
    """The workload with a name such as 588KiB, 2MiB-torch, 300x1MiB, robot or resnet50."""
    if name in ("resnet50", "resnet50-torch"):
        framework = name.partition("-")[2] or "numpy"
        return Workload(name, Weights(framework), receipt(framework))
    if name == "robot":  # The reply is 50 actions of 14 floats.
        return Workload(name, Observation("numpy"), Payload(50 * 14 * 4, seed=2))
    if name in OBJECTS:
        return Workload(name, Objects(name), receipt())
    kinds = {"strided": Strided, "transposed": Transposed, "varying": Varying}
    pattern = rf"(?:([1-9]\d*)x)?([1-9]\d*)(B|[KMG]iB)(?:-(torch|jax|cuda|{'|'.join(kinds)}))?"
    match = re.fullmatch(pattern, name)
    if not match or (match[1] and match[4] in kinds):
        raise ArgumentTypeError(f"{name} is not a size such as 588KiB, 2MiB-torch or resnet50")
    nbytes, variant = int(match[2]) * UNITS[match[3]], match[4]
    framework = variant if variant in ("torch", "jax", "cuda") else "numpy"
    if match[1]:
        return Workload(name, Layers(int(match[1]), nbytes, framework), receipt(framework))
    if variant in ("strided", "transposed") and nbytes % _ROW:
        raise ArgumentTypeError(f"{name}: a strided size must be a whole number of KiB")
    if variant == "varying":
        nbytes += nbytes // 2  # The named size is then the median.
    kind = kinds.get(variant, Payload)
    return Workload(name, kind(nbytes, 1, framework), kind(nbytes, 2, framework))


def _weights_file() -> str:
    """Download the weights, unless they are in the cache: then no network is needed."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    source = "timm/resnet50.a1_in1k", "model.safetensors"
    cached = try_to_load_from_cache(*source)
    return cached if isinstance(cached, str) else hf_hub_download(*source)

"""Where a tensor's memory is."""

import functools
import re
from typing import TypeAlias

from .errors import InvalidArgumentError, UnsupportedError

_DLPACK = {"cpu": 1, "cuda": 2, "cpu_pinned": 3}
_KINDS = {code: kind for kind, code in _DLPACK.items()} | {13: "cuda"}  # 13 is managed memory.
_FORM = re.compile(r"(cpu|cpu_pinned)(?::0)?|(?:cuda|gpu)(?::([0-9]{1,4}))?")


class Device:
    """A device: "cpu", "cpu_pinned", "cuda[:N]" or "gpu[:N]" in any case, or a DLPack tuple.

    `kind` is "cpu", "cpu_pinned" or "cuda". `index` is None on the host, and for a plain "cuda",
    which leaves the choice of GPU to the receiver.
    """

    __slots__ = ("index", "kind")
    kind: str
    index: int | None

    def __init__(self, spelling: "DeviceLike") -> None:
        match spelling:
            case (int(code), int(index)) if index >= 0:
                if code not in _KINDS:
                    raise UnsupportedError(f"DLPack device type {code} is neither CPU nor CUDA")
                self.kind = _KINDS[code]
                self.index = None if self.is_cpu else index
            case _ if form := _FORM.fullmatch(str(spelling).strip().lower()):
                self.kind = form[1] or "cuda"
                self.index = int(form[2]) if form[2] else None
            case _:
                raise InvalidArgumentError(
                    f"{spelling!r} is not a device: write 'cpu', 'cpu_pinned', 'cuda' or 'cuda:1'"
                )

    @property
    def is_cpu(self) -> bool:
        return self.kind != "cuda"

    @property
    def dlpack(self) -> tuple[int, int]:
        return _DLPACK[self.kind], self.index or 0

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Device):
            return self.index == other.index and self.kind == other.kind
        return isinstance(other, str) and str(self) == other

    def __hash__(self) -> int:
        return hash(str(self))


@functools.lru_cache(64)
def gpu_device(index: int) -> Device:
    return Device((_DLPACK["cuda"], index))


DeviceLike: TypeAlias = Device | str | tuple[int, int]
CPU = Device("cpu")

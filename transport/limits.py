"""The limits on one message, and on the memory of a process."""

import contextlib
import os
import re
from pathlib import Path

from .errors import InvalidArgumentError, ResourceExhaustedError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

MAX_DEPTH = 32  # Two protobuf levels each, and parsers stop at 100.
MAX_RANK = 64
MAX_TENSORS = 250_000
MAX_VALUES = 4_000_000
MAX_HEADER = 64 * MiB
MAX_OPTIONS = MiB  # The id, metadata and outputs of a request.
_LARGEST_HEADER = MAX_HEADER - 2 * MAX_OPTIONS  # The rest is for the tail, and for inline arrays.

SILENCE = 20  # Seconds until a peer that answers nothing at all counts as lost.

QUICK_COPY = MiB  # An event loop may copy this much itself: a thread takes as long to wake.
SMALL = 64 * KiB  # A tensor of this size or more has a block of memory to itself.


class Tally:
    """Holds a walk over one value to the limits, the same in both directions."""

    __slots__ = ("depth", "values")
    depth: int
    values: int

    def enter(self, items: int) -> None:
        """Count a container. The walker lowers `depth` again when it leaves."""
        self.depth += 1
        self.values += items
        if self.depth > MAX_DEPTH:
            raise InvalidArgumentError(f"nesting is deeper than the limit of {MAX_DEPTH}")
        if self.values > MAX_VALUES:
            check_value_count(self.values)


def check_value_count(count: int) -> None:
    if count > MAX_VALUES:
        raise ResourceExhaustedError(
            f"the value has more items than the limit of {MAX_VALUES:,}: use a tensor"
        )


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise ResourceExhaustedError(
            f"the value has more tensors than the limit of {MAX_TENSORS:,}: stack them"
        )


def check_header(size: int, advice: str = "put bulk data in tensors") -> None:
    if size > _LARGEST_HEADER:
        raise ResourceExhaustedError(
            f"the header is over the limit of {format_size(MAX_HEADER)}: {advice}"
        )


_UNITS = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("i", 1024))
}


def parse_size(size: int | str) -> int:
    """A positive number of bytes, from an int or from text such as "600kB" or "16 MiB"."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *((?:[kmgt]i?)?)b?", str(size).strip().lower())
    count = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if count <= 0:
        raise InvalidArgumentError(f"{size!r} is not a size: write 4096, '600kB' or '16 MiB'")
    return count


def format_size(count: int) -> str:
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if count >= unit:
            return f"{count / unit:.4g} {name}"
    return f"{count} B"


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def default_max_memory(root: Path = Path("/")) -> int:
    """Nine tenths of the machine's memory, or of the tightest cgroup around this process."""
    limit = physical_memory()
    for file in _cgroup_limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limit = min(limit, int(file.read_text()))
    return limit * 9 // 10


def _cgroup_limit_files(root: Path) -> list[Path]:
    files = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                leaf = Path(group.lstrip("/"))
                mount = root / "sys/fs/cgroup" / controllers
                files += [mount / folder / name for folder in (leaf, *leaf.parents)]
    return files

"""What this process may use of its machine."""

import contextlib
import resource
import uuid
from pathlib import Path
from typing import Any

from ..transport.gpu.devices import DEVICES
from ..transport.limits import default_max_memory, physical_memory
from ..transport.memory.copying import CORES

# Where a container sees its own quota and period: cgroup v2, then v1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def describe_host(root: Path = Path("/")) -> dict[str, Any]:
    usable, whole = default_max_memory(root), physical_memory()
    return {
        "gpus": [f"GPU-{uuid.UUID(bytes=gpu[:16].ljust(16))}" for gpu in DEVICES.uuids],
        "why_no_gpu": DEVICES.why_none,
        "cores": CORES,
        "cpu_limit": _cpu_limit(root / "sys/fs/cgroup"),
        "memory": whole,
        # The default is nine tenths of the limit, rounded down, and a limit is whole pages.
        "memory_limit": round(usable / 0.9 / 4096) * 4096 if usable < whole * 9 // 10 else None,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    }


def _cpu_limit(cgroup: Path) -> float | None:
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            return int(quota) / int(period) if int(quota) > 0 else None
    return None

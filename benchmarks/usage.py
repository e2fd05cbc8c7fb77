"""The CPU time and memory of other processes."""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from psutil import Process

MIB = 2**20


def cpu_seconds(processes: list[Process]) -> dict[int, float]:
    """By process id, from each one's CPU clock: /proc counts only in steps of 10 ms."""
    seconds = {}
    for process in processes:
        with suppress(OSError):
            seconds[process.pid] = time.clock_gettime(~process.pid << 3 | 2)  # clock_getcpuclockid
    return seconds


def pss(processes: list[Process]) -> int:
    """Their proportional set size in bytes, without files such as libraries.

    Each is read twice and the lesser taken. Otherwise pages that became shared between the
    readings of two processes would count one and a half times.
    """
    first, second = ([_pss(process) for process in processes] for _ in range(2))
    return sum(map(min, first, second))


def private_and_all_shared(processes: list[Process]) -> int:
    """Their private memory and page tables, and all the shared memory of the machine, in bytes.

    PSS misses shared pages that no process has mapped, such as a stored value before it is read.
    """
    own = (_sum_fields(f"/proc/{process.pid}/status", "RssAnon|VmPTE") for process in processes)
    return sum(own) + _sum_fields("/proc/meminfo", "Shmem")


def peak_pss(processes: list[Process], work: Callable[[], object]) -> int:
    """The most that was seen during `work`. Looking slows it down: never time it as well."""
    peak = 0
    pool = ThreadPoolExecutor(1)
    done = pool.submit(work)
    pool.shutdown(wait=False)
    while wait([done], timeout=0.001).not_done:
        peak = max(peak, pss(processes))
    done.result()
    return max(peak, pss(processes))


def _pss(process: Process) -> int:
    return _sum_fields(f"/proc/{process.pid}/smaps_rollup", "Pss_Anon|Pss_Shmem")


def _sum_fields(path: str, names: str) -> int:
    try:
        text = Path(path).read_text()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return 1024 * sum(map(int, re.findall(rf"^(?:{names}):\s+(\d+)", text, re.MULTILINE)))

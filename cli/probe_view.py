"""What `tensorwire probe` prints."""

from collections.abc import Mapping
from typing import Any

from ..client.probe_report import Report, Row, Workload
from .status import overview
from .terminal import Cell, counted, say, size, table

_STYLES = {"ok": "green", "failed": "bold red", "skipped": "dim"}
_CALLS_FOR_P99 = 100


def show_findings(report: Report) -> None:
    say(f"server: {report.address}")
    if report.lane is not None:
        say((f"lane: {report.lane}", "bold"))
    _heading("Connection")
    steps = (
        (step.name, (step.status, _STYLES[step.status]), _ms(step.seconds), step.detail)
        for step in report.steps
    )
    table(steps, indent=2)
    if report.server is None:
        return
    _heading("Server")
    table(overview(report.server), indent=2)
    _heading("This side")
    table(_client(report.client), indent=2)
    _heading("Lanes")
    table(((name, *_lane(state)) for name, state in report.lanes.items()), indent=2)


def _heading(title: str) -> None:
    say()
    say((title, "bold"))


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:6.1f} ms"


def _lane(state: Mapping[str, Any]) -> tuple[Cell, str]:
    if state["in_use"]:
        return ("in use", "green"), ""
    return "works" if state["works"] else ("not used", "yellow"), state["reason"]


def _client(host: Mapping[str, Any]) -> list[tuple[str, str]]:
    cpu, memory = counted(host["cores"], "core"), size(host["memory"])
    if host["cpu_limit"] is not None:
        cpu += f", limited to {host['cpu_limit']:g}: throttling raises p99"
    if host["memory_limit"] is not None:
        memory += f", limited to {size(host['memory_limit'])}"
    limited = host["cpu_limit"] or host["memory_limit"]
    return [
        ("versions", ", ".join(f"{name} {value}" for name, value in host["versions"].items())),
        ("GPUs", ", ".join(host["gpus"]) or f"none: {host['why_no_gpu']}"),
        ("CPU", cpu),
        ("memory", memory),
        ("limits", f"{host['open_files']:,} open files{'' if limited else ', no container limit'}"),
    ]


def show_measurements(report: Report, workload: Workload) -> None:
    rows = report.measurements
    timed = [row for row in rows if row.calls]
    pace = "" if workload.rate is None else f" at {workload.rate:g} calls/s each"
    place = "" if workload.device is None else f" on {workload.device}"
    _heading(f"Round trips, from {counted(workload.clients, 'client')}{place}{pace}")
    titles = "lane", ">size", ">calls", ">calls/s", ">p50 µs", ">p99 µs", ">GB/s", ">memcpy GB/s"
    if timed:
        table(map(_cells, timed), titles, indent=2)
    for row in rows:
        if not row.calls:
            say((f"  {row.lane}, {size(row.bytes)}: {row.error or row.skipped}", "yellow"))
    if timed:
        say()
    if any(row.tensors for row in timed):
        say("Each call carries that size both ways. Every byte was verified.")
    elif timed:
        say("This server has no echo, so these are the times of describe().")
    if any(row.calls < _CALLS_FOR_P99 for row in timed):
        say(f"Under {_CALLS_FOR_P99} calls, p99 is the slowest call: raise --duration for more.")


def _cells(row: Row) -> list[str]:
    counts = row.calls, row.calls_per_second or 0, (row.p50 or 0) * 1e6, (row.p99 or 0) * 1e6
    rates = row.bytes_per_second, row.copy_bytes_per_second
    return [
        row.lane,
        size(row.bytes) + (f" in {row.tensors:,}" if row.tensors > 1 else ""),
        *(f"{count:,.0f}" for count in counts),
        *("-" if rate is None else f"{rate / 1e9:.2f}" for rate in rates),
    ]

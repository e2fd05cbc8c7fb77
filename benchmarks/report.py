"""Tables of results, as Markdown and as JSON."""

import json
import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_PACKAGES = "tensorwire numpy grpcio ray torch pyzmq pyarrow tritonclient jax iceoryx2 websockets"
_UNITS = {"us": "µs", "ms": "ms", "mib": "MiB", "percent": "%", "cpu": "CPU"}


@dataclass
class Table:
    key: str
    title: str
    rows: list[Row]
    detail: bool = False  # Too long for a page of docs, so left out of the Markdown file.


def figures(rows: list[Row], key: str) -> dict[str, dict[str, float]]:
    """By workload, then by contender."""
    result: dict[str, dict[str, float]] = {}
    for row in rows:
        if key in row:
            result.setdefault(row["workload"], {})[row["contender"]] = row[key]
    return result


def medians(rows: list[Row]) -> dict[str, dict[str, float]]:
    return figures(rows, "median_us")


def side_by_side(rows: list[Row]) -> list[Row]:
    """The medians, with a row for each contender and a column for each workload."""
    by_workload = medians(rows)
    return [
        {"contender": name} | {load: times.get(name) for load, times in by_workload.items()}
        for name in dict.fromkeys(row["contender"] for row in rows if "median_us" in row)
    ]


def detail_tables(suite: str, rows: list[Row]) -> list[Table]:
    """Every figure, then whatever could not be timed."""
    keys = ("workload", "contender", "note")
    notes = [{key: row[key] for key in keys} for row in rows if "note" in row]
    return [
        Table(suite, f"{_heading(suite)}: every figure", rows, detail=True),
        Table(f"{suite}_notes", f"{_heading(suite)}: not timed", notes),
    ]


def timing_tables(suite: str, rows: list[Row]) -> list[Table]:
    """Those, then the medians side by side."""
    title = f"{_heading(suite)}: median µs a call"
    return [*detail_tables(suite, rows), Table(f"{suite}_medians", title, side_by_side(rows))]


def describe_machine() -> Row:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "versions": versions,
    }


def to_markdown(table: Table) -> str:
    """Padded, so that it also reads well in a terminal."""
    keys = dict.fromkeys(key for row in table.rows for key in row)
    columns = []
    for key in sorted(keys, key=lambda key: key == "note"):
        values = [row.get(key) for row in table.rows]
        heading = " ".join(_UNITS.get(word, word) for word in key.split("_"))
        cells = [heading, *map(_cell, values)]
        numeric = any(isinstance(value, int | float) for value in values)
        width = max(3, *map(len, cells[:1] if key == "note" else cells))
        cells = [cell.rjust(width) if numeric else cell.ljust(width) for cell in cells]
        columns.append([cells[0], "-" * (width - 1) + (":" if numeric else "-"), *cells[1:]])
    lines = [f"| {' | '.join(line)} |\n" for line in zip(*columns, strict=True)]
    return f"### {table.title}\n\n{''.join(lines)}"


def write_markdown(path: Path, machine: Row, tables: list[Table]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    heading = (
        f"{machine['cpu']}, {machine['cores']} cores, Linux {machine['kernel']}; {versions}.\n"
    )
    brief = [to_markdown(table) for table in tables if not table.detail]
    path.write_text("\n".join([heading, *brief]), encoding="utf-8")


def write_json(path: Path, machine: Row, tables: list[Table]) -> None:
    results = {"machine": machine} | {table.key: table.rows for table in tables}
    path.write_text(json.dumps(results, indent=1) + "\n")


def _heading(suite: str) -> str:
    return {"asyncio": "asyncio", "gpu": "GPU", "tls": "TLS"}.get(suite, suite.title())


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    return "" if value is None else str(value).replace("|", "/")

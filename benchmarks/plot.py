"""A panel for each workload, with a line for each contender."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from .contenders import CONTENDERS, LANES, PEERS
from .report import Row, Table, medians

_GROUPS = {
    "host": "Same host",
    "tcp": "Through TCP",
    "grpc": "Through gRPC",
    "reference": "For reference",
}
_OURS, _PEER, _REFERENCE = "#d9480f", "#4c6a8a", "#80868b"
_COLUMNS = 3
_SUITES = ("speed", "cliffs")


def write_plots(path: Path, machine: Row, tables: list[Table]) -> None:
    """The first suite with timings goes to `path`, and the others beside it."""
    timed = [table for table in tables if table.key in _SUITES and medians(table.rows)]
    for table in timed:
        target = path if table is timed[0] else path.with_stem(f"{path.stem}-{table.key}")
        _draw(medians(table.rows), machine).savefig(target, dpi=120)


def _draw(by_workload: dict[str, dict[str, float]], machine: Row) -> Figure:
    present = {name for times in by_workload.values() for name in times}
    lines: list[str] = []
    for group, heading in _GROUPS.items():
        if names := [c.name for c in CONTENDERS if c.group == group and c.name in present]:
            lines += [heading, *names]

    columns = min(_COLUMNS, len(by_workload))
    rows = -(-len(by_workload) // columns)
    size = (2.5 + 3.4 * columns, 0.7 + rows * (0.8 + 0.21 * len(lines)))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(
        f"Median time of a call (log scale, left is faster)\n"
        f"{machine['cpu']}, {machine['cores']} cores"
    )
    for index, (workload, times) in enumerate(by_workload.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(workload, fontweight="bold")
        _draw_panel(axes, lines, times)
        axes.tick_params(axis="y", length=0, labelleft=index % columns == 0)
    return figure


def _draw_panel(axes: Axes, lines: list[str], times: dict[str, float]) -> None:
    peers = {peer.name for peer in PEERS}
    left, right = min(times.values()) / 3, max(times.values()) * 8
    axes.set(xscale="log", xlim=(left, right), ylim=(len(lines) - 0.3, -0.5))
    axes.set_yticks(range(len(lines)), lines)
    for y, (name, label) in enumerate(zip(lines, axes.get_yticklabels(), strict=True)):
        if name in _GROUPS.values():
            label.set_fontweight("bold")
            continue
        color = _OURS if name in LANES else _PEER if name in peers else _REFERENCE
        label.set_color(color)
        if name in times:
            axes.hlines(y, left, times[name], color=color, alpha=0.35, linewidth=2)
            axes.plot(times[name], y, "o", color=color)
            axes.annotate(
                _duration(times[name]), (times[name], y), (7, -3.5), textcoords="offset points"
            )
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(lambda value, _: _duration(value))
    axes.grid(axis="x", alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def _duration(microseconds: float) -> str:
    rounded = float(f"{microseconds:.3g}")
    scale, unit = (1e6, "s") if rounded >= 1e6 else (1e3, "ms") if rounded >= 1e3 else (1, "µs")
    return f"{rounded / scale:g} {unit}"

"""All that reaches the screen. Text stays text, and only a terminal gets styles and wrapping."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

Cell = str | tuple[str, str]  # Text, alone or with its style.
Advance = Callable[[int], None]

_WIDEST = 200  # A longer cell sticks out of its column, and does not make every row as long.


def _text(cell: Cell) -> Text:
    from ..transport.errors import printable

    text, style = (cell, "") if isinstance(cell, str) else cell
    return Text(text if text.isprintable() else printable(text), style)


def say(line: Cell = "") -> None:
    if sys.stdout.isatty():
        Console().print(_text(line), soft_wrap=True)
    else:
        print(_text(line).plain, flush=True)


def complain(line: str) -> None:
    print(_text(line).plain, file=sys.stderr, flush=True)


def table(rows: Iterable[Sequence[Cell]], titles: Sequence[str] = (), indent: int = 0) -> None:
    """A title that starts with ">" sets its column flush right."""
    head = [[(title.lstrip(">"), "bold") for title in titles]] if titles else []
    cells = [[_text(cell) for cell in row] for row in (*head, *rows)]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)]
    right = [title.startswith(">") for title in titles] or [False] * len(widths)
    console = Console()
    if sys.stdout.isatty() and indent + sum(widths) + 2 * (len(widths) - 1) > console.width:
        from rich.padding import Padding

        grid = Table.grid(padding=(0, 2))
        for flush_right in right:
            grid.add_column(justify="right" if flush_right else "left", overflow="fold")
        for row in cells:
            grid.add_row(*row)
        console.print(Padding.indent(grid, indent))
        return
    for row in cells:
        for cell, width, flush_right in zip(row, widths, right, strict=True):
            pad = cell.pad_left if flush_right else cell.pad_right
            pad(max(0, min(width, _WIDEST) - cell.cell_len))
        line = Text(" " * indent) + Text("  ").join(row)
        line.rstrip()
        if sys.stdout.isatty():
            console.print(line)
        else:
            print(line.plain)
    sys.stdout.flush()


def say_json(value: Any) -> None:
    """Tensors become lists, and bytes their repr."""
    print(json.dumps(value, indent=2, default=lambda v: getattr(v, "tolist", v.__repr__)()))


def size(count: int) -> str:
    from ..transport.limits import format_size

    return format_size(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@contextlib.contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Advance]:
    """A bar of bytes on a terminal, erased at the end. Without a total it only shows the time."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich import progress as bars

    columns = [bars.TextColumn(label), bars.BarColumn(30), bars.TimeElapsedColumn()]
    if total is not None:
        columns += [bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn()]
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)

"""What `tensorwire probe` prints."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from ..client.client import connect
from ..client.lanes import LANES
from ..client.probe import measure
from ..transport.errors import UnavailableError
from ..transport.limits import KiB, MiB, format_size

_SIZES = (KiB, 588 * KiB, 16 * MiB)
_SECONDS_EACH = 0.15
# It ends when its standard input does, so it cannot outlive the probe.
_OWN_SERVER = """
import sys, tensorwire
with tensorwire.Server("127.0.0.1:0") as server:
    print(server.address, flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def _own_server() -> Iterator[str]:
    command, pipe = [sys.executable, "-P", "-c", _OWN_SERVER], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, start_new_session=True
    ) as process:
        if not (address := process.stdout and process.stdout.readline().strip()):
            raise UnavailableError("the probe's own server did not start")
        yield address


def run(address: str | None) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    with _own_server() if address is None else contextlib.nullcontext(address) as target:
        with connect(target) as client:
            console.print(f"server: {target}\nlane: {client.lane}\n\n{client.explain()}\n")
            room = client.describe()["limits"]["max_memory"]
        table = Table("lane", box=None, pad_edge=False)
        for title in ("size", "p50 µs", "p99 µs", "GB/s"):
            table.add_column(title, justify="right")
        for lane in LANES:
            try:
                client = connect(target, lane=lane)
            except UnavailableError:
                continue
            with client:
                for result in (measure(client, s, _SECONDS_EACH) for s in _SIZES if s <= room):
                    times = (f"{seconds * 1e6:,.0f}" for seconds in (result.p50, result.p99))
                    rate = f"{result.bytes_per_second / 1e9:.2f}"
                    table.add_row(lane, format_size(result.size), *times, rate)
        console.print(table)
        console.print("\nEach call carries that size both ways. Every byte was verified.")

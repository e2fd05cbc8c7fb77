"""The probe's measurements as a picture."""

from pathlib import Path

from ..client.probe_report import Report
from .exits import Failure
from .output_file import OutputFile
from .terminal import size


class Plot(OutputFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, (".png", ".svg", ".pdf"))
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise Failure(
                "--plot needs matplotlib: install tensorwire with the extra plot"
            ) from None
        self._figure = Figure((10, 4), layout="constrained")

    def draw(self, report: Report) -> None:
        rows = sorted((row for row in report.measurements if row.calls), key=lambda row: row.bytes)
        sizes = sorted({row.bytes for row in rows})
        latency, bandwidth = self._figure.subplots(1, 2)
        for lane in dict.fromkeys(row.lane for row in rows):
            own = [row for row in rows if row.lane == lane]
            places = [sizes.index(row.bytes) for row in own]
            (line,) = latency.plot(
                places, _scaled([r.p50 for r in own], 1e6), "o-", label=f"{lane} p50"
            )
            color = line.get_color()
            latency.plot(
                places, _scaled([r.p99 for r in own], 1e6), "x:", color=color, label=f"{lane} p99"
            )
            rates = _scaled([row.bytes_per_second for row in own], 1e-9)
            bandwidth.plot(places, rates, "o-", color=color, label=lane)
        copies = {row.bytes: row.copy_bytes_per_second for row in rows}
        bandwidth.plot(_scaled(list(copies.values()), 1e-9), "s--", color="gray", label="memcpy")
        latency.set(ylabel="round trip, µs", yscale="log")
        bandwidth.set(ylabel="GB/s", ylim=(0, None))
        for axes in (latency, bandwidth):
            axes.set_xticks(range(len(sizes)), [size(count) for count in sizes])
            axes.set_xlabel("size, each way")
            axes.grid(alpha=0.3)
            axes.legend()
        self._figure.suptitle(f"tensorwire probe {report.address}")
        with self.draft() as file:
            self._figure.savefig(file, format=self.suffix[1:], dpi=150)


def _scaled(values: list[float | None], factor: float) -> list[float]:
    return [(value or 0) * factor for value in values]

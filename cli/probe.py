"""`tensorwire probe`: its arguments, its own server, and its verdict."""

import contextlib
import dataclasses
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tensorwire as tw

from .exits import Exit, Failure, failure_of
from .options import (
    AsJson,
    Connection,
    argument,
    connects,
    option,
    path_option,
    seconds,
    time_option,
)
from .terminal import progress, say_json

if TYPE_CHECKING:
    from ..client.probe import Payload
    from ..client.probe_report import Report

# It ends when its standard input does, so it cannot outlive the probe.
_OWN_SERVER = """
import sys, tensorwire
with tensorwire.Server("127.0.0.1:0") as server:
    print(server.address, flush=True)
    sys.stdin.read()
"""


@connects
def probe(
    connection: Connection,
    address: Annotated[
        str | None, argument("ADDRESS", "The server. Without it, the probe starts its own.")
    ] = None,
    size: Annotated[
        list[str] | None, option("SIZE", "Bytes a call, such as 600kB. May be repeated.")
    ] = None,
    like: Annotated[
        Path | None, path_option("FILE", "Send random tensors shaped like this file's.")
    ] = None,
    rate: Annotated[float | None, option("N", "Calls a second from each client.")] = None,
    duration: Annotated[float | None, time_option("For each size on each lane.")] = None,
    clients: Annotated[int, option("N", "Connections that call at once.", min=1, max=256)] = 1,
    device: Annotated[str | None, option("DEVICE", "Send from this one, such as cuda:0.")] = None,
    plot: Annotated[Path | None, path_option("FILE", "Draw a .png, .svg or .pdf file.")] = None,
    as_json: AsJson = False,
    require_lane: Annotated[str | None, option("LANE", "Exit with 5 unless it is in use.")] = None,
    max_p99: Annotated[
        float | None,
        option(
            "TIME",
            "Exit with 6 if the lane in use is slower, such as 5ms.",
            parser=lambda text: seconds(text, bare=""),
        ),
    ] = None,
    timeout: Annotated[float, time_option("For each step of connecting. The default is 3s.")] = 3,
) -> None:
    """Find out why a connection is slow or fails.

    It runs none of the server's methods, and writes nothing to its store.
    """
    from ..client.lanes import LANES
    from ..client.probe_report import Probe, Workload
    from ..transport.gpu.devices import DEVICES
    from .plot import Plot
    from .probe_view import show_findings, show_measurements

    require_lane, known = require_lane and require_lane.strip().lower(), (*LANES, "cuda-ipc")
    if require_lane not in (None, *known):
        raise Failure(f"--require-lane must be one of {', '.join(known)}, not {require_lane!r}")
    if rate is not None and not rate > 0:
        raise Failure("--rate must be more than 0")
    if device is not None:
        DEVICES.resolve(tw.Device(device))
    workload = Workload(_payloads(size or [], like), duration, rate, clients, device)
    picture = None if plot is None else Plot(plot)
    failure = None
    with _own_server() if address is None else contextlib.nullcontext(address) as target:
        run = Probe(target, connection.options(), timeout)
        try:
            try:
                run.examine()
            finally:
                if not as_json and run.report.steps:
                    show_findings(run.report)
            with progress("measuring"):
                run.measure(workload)
        except tw.Error as error:
            failure = failure_of(error)
    report = run.report
    failure = failure or _verdict(report, require_lane, max_p99)
    if as_json:
        say_json(dataclasses.asdict(report) | {"error": failure and str(failure)})
    elif report.measurements:
        show_measurements(report, workload)
    if picture and any(row.calls for row in report.measurements):
        picture.draw(report)
    if failure:
        raise failure


def _payloads(sizes: list[str], like: Path | None) -> "list[Payload]":
    from ..client.probe import Payload
    from ..transport.limits import parse_size
    from .reading import read

    payloads = [Payload.of_size(parse_size(size)) for size in sizes]
    if like is not None:
        payloads.append(Payload.like(read(like).tensors))
        if not payloads[-1].nbytes:
            raise Failure(f"{like} holds no data")
    return payloads


def _verdict(report: "Report", lane: str | None, max_p99: float | None) -> Failure | None:
    if lane is not None and not (state := report.lanes.get(lane, {})).get("in_use"):
        reason = state.get("reason", "the server does not offer it")
        return Failure(f"the {lane} lane is not in use: {reason}", Exit.WRONG_LANE)
    for row in report.measurements:
        if row.error:
            return Failure(f"a call on the {row.lane} lane failed: {row.error}", Exit.FAILED)
    for row in report.measurements:
        if max_p99 is not None and row.lane == report.lane and (row.p99 or max_p99 * 2) > max_p99:
            found = f"is {row.p99 * 1e3:.4g} ms" if row.p99 else f"is unknown ({row.skipped})"
            message = f"p99 for {row.bytes:,} bytes {found}, and the limit is {max_p99 * 1e3:g} ms"
            return Failure(message, Exit.TOO_SLOW)
    return None


@contextlib.contextmanager
def _own_server() -> Iterator[str]:
    command, pipe = [sys.executable, "-P", "-c", _OWN_SERVER], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, start_new_session=True
    ) as process:
        try:
            if not (address := process.stdout and process.stdout.readline().strip()):
                raise Failure("the probe's own server did not start", Exit.FAILED)
            yield address
        finally:
            process.kill()  # It holds nothing that would outlive it.

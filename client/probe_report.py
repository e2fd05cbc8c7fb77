"""The whole probe: reach a server, ask what it is, and measure each lane that works."""

import contextlib
import functools
from dataclasses import asdict, dataclass, field
from typing import Any

from ..transport.deadline import NEVER, Deadline
from ..transport.errors import DeadlineExceededError, Error, UnavailableError, UnsupportedError
from ..transport.limits import KiB, MiB
from ..transport.version import versions
from .client import Client
from .lanes import LANES
from .probe import Pace, Payload, describe_trip, echo_trip, measure
from .probe_host import describe_host
from .probe_steps import Approach, Step, connect_within
from .settings import ConnectOptions

_SIZES = (KiB, 588 * KiB, 16 * MiB)
_GLANCE_SECONDS = 0.15  # For each size on each lane, when no workload is given.
_GLANCE_BUDGET = 2.5  # For all of them, however slow the network is.
_WORKLOAD_SECONDS = 1.0
_SPARE_LANE_SECONDS = 1.0


@dataclass(frozen=True)
class Workload:
    payloads: list[Payload] = field(default_factory=list)
    duration: float | None = None
    rate: float | None = None
    clients: int = 1
    device: str | None = None


@dataclass
class Row:
    """One payload on one lane. `error` or `skipped` says why it has no times."""

    lane: str
    bytes: int
    tensors: int
    calls: int = 0
    p50: float | None = None
    p99: float | None = None
    calls_per_second: float | None = None
    bytes_per_second: float | None = None  # Of the median call, counting both ways.
    copy_bytes_per_second: float | None = None
    skipped: str = ""
    error: str = ""


@dataclass
class Report:
    address: str
    lane: str | None = None
    gpu_lane: str | None = None
    steps: list[Step] = field(default_factory=list)
    server: dict[str, Any] | None = None
    client: dict[str, Any] = field(default_factory=dict)
    lanes: dict[str, dict[str, Any]] = field(default_factory=dict)
    measurements: list[Row] = field(default_factory=list)


class Probe:
    """`report` holds all that was learned, also after a method has raised."""

    def __init__(self, address: str, options: ConnectOptions, timeout: float) -> None:
        self._approach = Approach(address, options, timeout)
        self._options, self._timeout = options, timeout
        self.report = Report(str(self._approach.address))

    def examine(self) -> None:
        report = self.report
        report.client = {"versions": versions()} | describe_host()
        try:
            client = self._approach.connect()
        finally:
            report.steps = self._approach.steps
        with client:
            report.lane, report.gpu_lane = client.lane, client.gpu_lane
            report.server = client.describe(self._timeout)
            reasons = client.lanes()
        automatic = self._options.get("lane", "auto") == "auto"
        # Those before the lane in use have been tried, and those after it have not.
        untried = list(LANES)[list(LANES).index(report.lane) + 1 :] if automatic else []
        for lane, reason in reasons.items():
            works = not reason
            if lane in untried:
                try:
                    self._connect(lane, _SPARE_LANE_SECONDS).close()
                    works = True
                except UnavailableError as error:
                    reason = str(error).removeprefix(f"cannot use the {lane} lane: ")
            report.lanes[lane] = {"in_use": not reason, "works": works, "reason": reason}

    def _connect(self, lane: str, timeout: float) -> Client:
        return connect_within(self.report.address, self._options | {"lane": lane}, timeout)

    def measure(self, workload: Workload) -> None:
        lanes = [lane for lane in LANES if self.report.lanes.get(lane, {}).get("works")]
        payloads = workload.payloads or [Payload.of_size(size) for size in _SIZES]
        glance = workload == Workload(device=workload.device)
        seconds = workload.duration or (_GLANCE_SECONDS if glance else _WORKLOAD_SECONDS)
        pace = Pace(seconds, workload.rate)
        copy_seconds = functools.cache(lambda index: payloads[index].copy_seconds())
        for lane in lanes:
            with contextlib.ExitStack() as stack:
                clients = [
                    stack.enter_context(self._connect(lane, self._timeout))
                    for _ in range(workload.clients)
                ]
                deadline = NEVER.within(_GLANCE_BUDGET / len(lanes) if glance else None)
                for index, payload in enumerate(payloads):
                    row = self._row(lane, clients, payload, workload, pace, deadline)
                    self.report.measurements.append(row)
                    if not row.tensors:
                        break
                    if row.p50:
                        row.bytes_per_second = 2 * row.bytes / row.p50
                        row.copy_bytes_per_second = 2 * row.bytes / copy_seconds(index)

    def _row(
        self,
        lane: str,
        clients: list[Client],
        payload: Payload,
        workload: Workload,
        pace: Pace,
        deadline: Deadline,
    ) -> Row:
        size, count = payload.nbytes, len(payload.tensors)
        if size > (self.report.server or {})["limits"].get("max_memory", size):
            fault = "it is more than the server's max_memory"
            if workload.payloads:
                return Row(lane, size, count, error=fault)
            return Row(lane, size, count, skipped=fault)
        try:
            try:
                echo_trip(clients[0], Payload({}), None)(self._timeout)
                trips = [echo_trip(client, payload, workload.device) for client in clients]
            except UnsupportedError:
                size, count, trips = 0, 0, [describe_trip(client) for client in clients]
            return Row(lane, size, count, **asdict(measure(trips, pace, deadline)))
        except Error as error:
            if isinstance(error, DeadlineExceededError) and deadline.is_over():
                return Row(lane, size, count, skipped="too slow for a quick look: pass --size")
            return Row(lane, size, count, error=str(error))

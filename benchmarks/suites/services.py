"""Streams, asyncio, many clients, a paced 50 Hz, tracing and TLS."""

import math
import timeit
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module

from ..contenders import Contender, named
from ..crowd import compare_crowd
from ..report import Row, Table, detail_tables, medians, side_by_side
from ..targets import at_least, judge, result
from ..timing import Plan, compare
from ..workloads import Workload

_OURS = "tensorwire-shm"
_PACED_PEERS = ("pyzmq-ipc", "pyzmq-tcp", "torch-rpc-default")

CONTENDERS = (_OURS, "tensorwire-tcp", "grpcio", *_PACED_PEERS)
SIZES = ("1KiB", "588KiB", "16MiB")

_ITEMS = 1000
_CLIENTS = 8
_HERTZ = 50
_PACED_CALLS = 300
_TRACING_LIMIT_US = 2.0


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    def at(*sizes: str) -> list[Workload]:
        return [workload for workload in workloads if workload.name in sizes]

    yield from _streams(contenders, at("1KiB"), plan)
    yield from _asyncio(contenders, workloads, plan)
    yield from _crowds(contenders, at("1KiB", "588KiB"), plan)
    yield from _paced(contenders, at("588KiB"), plan)
    yield from _tls(contenders, workloads, plan)
    yield Table("tracing", "Tracing with no SDK: µs added to a call", [_tracing()])


def _streams(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    streams = [c.variant("stream", items=_ITEMS) for c in named(contenders, _OURS, "grpcio")]
    rows = compare(streams, workloads, plan)
    yield from detail_tables("stream", rows)
    rates = []
    for workload, times in medians(rows).items():
        row: Row = {name: 1e6 * _ITEMS / microseconds for name, microseconds in times.items()}
        if len(row) == 2:
            row |= at_least(row[f"{_OURS}-stream"] / row["grpcio-stream"], 3)
        rates.append({"item": workload} | row)
    yield Table("stream_targets", f"Streams of {_ITEMS:,} items: items a second", rates)


def _asyncio(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    awaited = [c.variant("aio") for c in named(contenders, _OURS, "pyzmq-ipc")]
    rows = compare(awaited, workloads, plan)
    yield from detail_tables("asyncio", rows)
    targets = {workload.name: None for workload in workloads} | {"588KiB": 2}
    verdicts = list(judge(rows, f"{_OURS}-aio", ["pyzmq-ipc-aio"], targets))
    yield Table("asyncio_targets", "asyncio: the median call, beside `zmq.asyncio`", verdicts)


def _crowds(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    rows = []
    for ours in named(contenders, _OURS):
        for options, target in ({"concurrency": _CLIENTS}, 1), ({}, None):
            contender = replace(ours, options=ours.options | options)
            for row in compare_crowd(contender, workloads, plan, _CLIENTS):
                setting = {"concurrency": str(options.get("concurrency", "default"))}
                verdict = {} if "note" in row else at_least(row["together"] / row["alone"], target)
                rows.append(setting | row | verdict)
    yield Table("clients", f"{_CLIENTS} client processes together: calls a second", rows)


def _paced(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    calls = math.ceil((_HERTZ if plan.quick else _PACED_CALLS) / plan.rounds)
    paced = replace(plan, seconds=calls / _HERTZ, hertz=_HERTZ)
    rows = compare(named(contenders, _OURS, *_PACED_PEERS), workloads, paced)
    shown = ("contender", "median_us", "p99_us", "cpu_us", "calls", "note")
    brief = [{key: row[key] for key in shown if key in row} for row in rows]
    yield Table("paced", f"Paced at {_HERTZ} Hz, 588KiB each way", brief)
    verdicts = list(judge(rows, _OURS, _PACED_PEERS, {"588KiB": 2}, "p99_us"))
    yield Table("paced_targets", f"Paced at {_HERTZ} Hz: p99, beside the best peer's", verdicts)


def _tls(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    plain = named(contenders, "tensorwire-tcp")
    rows = compare([*plain, *(c.variant("tls") for c in plain)], workloads, plan)
    yield from detail_tables("tls", rows)
    yield Table("tls_medians", "The tcp lane with TLS: median µs a call", side_by_side(rows))


def _tracing() -> Row:
    """Each side of a call asks once whether to trace, and does no more if not."""
    import_module("opentelemetry.trace")
    is_wanted = import_module("tensorwire.transport.tracing").is_wanted
    if is_wanted():
        return {"note": "skipped: an SDK is set up"}
    calls = 20_000
    times = timeit.repeat("is_wanted(); is_wanted()", number=calls, globals=locals())
    cost = 1e6 * sorted(times)[len(times) // 2] / calls
    verdict = result(cost < _TRACING_LIMIT_US)
    return {"cost_us": cost, "limit_us": _TRACING_LIMIT_US, "result": verdict}

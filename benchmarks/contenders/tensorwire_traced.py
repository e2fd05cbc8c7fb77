"""tensorwire with OpenTelemetry's SDK set up on both sides. Spans are recorded, then dropped."""

import functools
from contextlib import AbstractContextManager

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from ..workloads import Workload
from . import Call
from . import tensorwire as plain


@functools.cache
def start_sdk() -> None:
    trace.set_tracer_provider(TracerProvider())


def serve(workload: Workload, lane: str) -> AbstractContextManager[str]:
    start_sdk()
    return plain.serve(workload, lane)


def connect(address: str, workload: Workload, lane: str) -> AbstractContextManager[Call]:
    start_sdk()
    return plain.connect(address, workload, lane)

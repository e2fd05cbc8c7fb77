"""Spans and W3C trace context, through OpenTelemetry's API.

Nothing of it is imported until the program has done so, or a traced request comes.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from .errors import Error, printable
from .version import VERSION
from .workers import import_shielded

HEADERS = ("traceparent", "tracestate", "baggage")


class _Api:
    def __init__(self) -> None:
        self.context = import_shielded("opentelemetry.context")
        self.trace = import_shielded("opentelemetry.trace")
        self.tracer = self.trace.get_tracer("tensorwire", VERSION)
        w3c = import_shielded("opentelemetry.trace.propagation.tracecontext")
        baggage = import_shielded("opentelemetry.baggage.propagation")
        self.propagators = w3c.TraceContextTextMapPropagator(), baggage.W3CBaggagePropagator()


_api = functools.cache(_Api)


def has_sdk() -> bool:
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return False
    # The public getter reads the environment each time that it finds none, for over a microsecond.
    return getattr(trace, "_TRACER_PROVIDER", True) is not None and (
        type(_api().trace.get_tracer_provider()) is not _api().trace.ProxyTracerProvider
    )


def is_wanted() -> bool:
    """Whether an SDK is set up, or there is a context to pass on without one."""
    return "opentelemetry.trace" in sys.modules and (
        has_sdk() or bool(_api().context.get_current())
    )


class Span:
    """A caller's span, or with the headers that came with a request, a server's."""

    def __init__(self, method: str, headers: Mapping[str, str] | None = None) -> None:
        api, kinds = _api(), _api().trace.SpanKind
        parent = api.context.get_current() if headers is None else api.context.Context()
        for propagator in api.propagators if headers else ():
            parent = propagator.extract(headers, parent)
        method = printable(method[:200])
        self._span: Any = api.tracer.start_span(
            method,
            parent,
            kinds.CLIENT if headers is None else kinds.SERVER,
            {"rpc.system": "tensorwire", "rpc.method": method},
        )
        # Without an SDK the span may have no identity, and must not hide the parent that has.
        is_valid = self._span.get_span_context().is_valid
        self._context = api.trace.set_span_in_context(self._span, parent) if is_valid else parent

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for propagator in _api().propagators:
            propagator.inject(headers, self._context)
        return headers

    def attach(self) -> None:
        """Make it current for good. Run this in context variables that end with the call."""
        _api().context.attach(self._context)

    def end(
        self, lane: str, sent: int, received: int, queued: float, error: BaseException | None
    ) -> None:
        span = self._span
        span.set_attributes(
            {
                "tensorwire.lane": lane,
                "tensorwire.bytes_sent": sent,
                "tensorwire.bytes_received": received,
                "tensorwire.queued_seconds": queued,
            }
        )
        if error is not None:
            span.set_attribute("error.type", type(error).__name__)
            if isinstance(error, Error):
                span.set_attribute("rpc.grpc.status_code", error.code.value[0])
            span.set_status(_api().trace.StatusCode.ERROR, printable(str(error)))
        span.end()

"""Prometheus metrics. Every label's values come from the server, never from a peer."""

import contextlib
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, Counter, Histogram, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..protos import tensorwire_pb2 as pb
from ..transport import forks, usage
from ..transport.address import Address
from ..transport.errors import Error, UnavailableError
from ..transport.workers import start_thread
from .method import Method

_BUCKETS = [scale * 10.0**power for power in range(-4, 2) for scale in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, address: Address, methods: Callable[[], Mapping[str, Method]]) -> None:
        self._methods = methods
        self._fallbacks: dict[tuple[str, str], int] = {}
        registry = CollectorRegistry()
        common = {"namespace": "tensorwire", "registry": registry}
        self._calls = Counter("calls", "Calls that have ended.", ["method", "lane"], **common)  # type: ignore[arg-type]
        self._errors = Counter("errors", "Calls that failed.", ["method", "code"], **common)  # type: ignore[arg-type]
        self._bytes = Counter("bytes", "Bytes of tensors.", ["lane", "direction"], **common)  # type: ignore[arg-type]
        self._seconds = Histogram(
            "tensorwire_call_seconds",
            "From a request's arrival to its last reply.",
            ["method"],
            registry=registry,
            buckets=_BUCKETS,
        )
        registry.register(self)
        with contextlib.ExitStack() as undo:
            try:
                self._http = undo.enter_context(_HttpServer(address.numeric(), address.port))
            except OSError as error:
                raise UnavailableError(f"cannot serve metrics on {address}: {error}") from None
            self._http.set_app(make_wsgi_app(registry))
            forks.in_child(self._http.socket, socket.socket.close)
            self._thread = start_thread("tensorwire-metrics", self._http.serve_forever)
            undo.pop_all()
        self.address = Address(address.host, self._http.server_port)

    def count(
        self,
        method: Method | None,
        lane: str,
        seconds: float,
        sent: int,
        received: int,
        error: Error | None,
    ) -> None:
        name = "(unknown)" if method is None else method.name
        self._calls.labels(name, lane).inc()
        self._seconds.labels(name).observe(seconds)
        self._bytes.labels(lane, "sent").inc(sent)
        self._bytes.labels(lane, "received").inc(received)
        if error is not None:
            self._errors.labels(name, error.code.name).inc()

    def count_fallbacks(self, fallbacks: Iterable[pb.Fallback], lanes: list[str]) -> None:
        for fallback in fallbacks:
            if fallback.lane in lanes and fallback.reason in pb.FallbackReason.values():
                reason = pb.FallbackReason.Name(fallback.reason).removeprefix("FALLBACK_REASON_")
                key = fallback.lane, reason.lower()
                with forks.LOCK:
                    self._fallbacks[key] = self._fallbacks.get(key, 0) + 1

    def collect(self) -> Iterator[Metric]:
        queue = GaugeMetricFamily("tensorwire_queue_depth", "Calls that wait.", labels=["method"])
        for name, method in self._methods().items():
            queue.add_metric([name], len(method.gate.waiting))
        pools = GaugeMetricFamily(
            "tensorwire_pool_bytes", "Memory of this process's pools.", labels=["pool", "state"]
        )
        for kind, states in usage.summarize().items():
            for state, size in states.items():
                pools.add_metric([kind, state], size)
        fallbacks = CounterMetricFamily(
            "tensorwire_fallbacks", "Times that a lane was passed over.", labels=["lane", "reason"]
        )
        for labels, count in (dict(usage.FALLBACKS) | self._fallbacks).items():
            fallbacks.add_metric(labels, count)
        yield from (queue, pools, fallbacks)

    def close(self) -> None:
        self._http.shutdown()
        self._thread.join()
        self._http.server_close()


class _HttpServer(ThreadingMixIn, WSGIServer):
    """prometheus_client's own would leave its port open if its thread could not start."""

    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler)


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """The base class would write a line to stderr for every scrape."""

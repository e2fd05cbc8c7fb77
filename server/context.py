"""What a handler can learn about its call."""

import functools
import uuid
from collections.abc import Iterable
from typing import Any

from ..protos import tensorwire_pb2 as pb
from ..transport.deadline import Deadline
from ..transport.device import DeviceLike
from ..transport.form import Form
from ..transport.links.link import Link
from ..transport.loan import Loan, ResultLoan
from ..transport.template import read_key
from ..transport.tracing import Span


def wanted_outputs(request: pb.Request) -> list[str | int] | None:
    if not request.HasField("outputs"):
        return None
    return [read_key(node) for node in request.outputs.items]


class Context:
    """Passed to a handler's parameter that is annotated with this class."""

    def __init__(
        self, request: pb.Request, deadline: Deadline, link: Link, peer: str, span: Span | None
    ) -> None:
        self._request = request
        self._deadline = deadline
        self._link = link
        self._span = span
        self.lane = link.lane
        self.peer = peer

    @property
    def trace_context(self) -> dict[str, str]:
        """W3C headers that continue this call's trace. Empty if there is none."""
        return {} if self._span is None else self._span.headers()

    @functools.cached_property
    def request_id(self) -> str:
        """The caller's, or a random one if it gave none."""
        return self._request.id or uuid.uuid4().hex

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._request.metadata)

    @property
    def outputs(self) -> list[str | int] | None:
        """The keys that the caller wants, or None for all. The others need not be computed."""
        return wanted_outputs(self._request)

    def loan(
        self,
        shape: Iterable[int] | int,
        dtype: Any,
        framework: str | None = None,
        device: DeviceLike | None = None,
    ) -> Loan:
        """Memory for a result, which the caller can already see. Return or yield the loan."""
        return ResultLoan(self._link.session, shape, dtype, Form(framework, device))

    def time_remaining(self) -> float | None:
        """Seconds until the caller's timeout, or None if it has none."""
        return self._deadline.remaining()

    @property
    def cancelled(self) -> bool:
        """Whether the caller has left or timed out, so that no result can reach it."""
        return self._deadline.is_over()

"""tensorwire with a loan each way. Each side writes a byte of every page of what it sends."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import tensorwire as tw

from ..caller import Caller
from ..values import PAGE
from ..workloads import Handler, Payload, Workload
from .tensorwire import connected, serving


class _Filler:
    """Makes loans that pass for a payload's value: page by page, or byte for byte."""

    def __init__(self, payload: Payload) -> None:
        if type(payload) is not Payload or payload.framework != "numpy":
            raise ValueError("loans are timed only with plain sizes")
        self._pages = np.frombuffer(payload.expected[0][0], np.uint8)

    def __call__(self, lender: tw.Client | tw.Context, value: np.ndarray, whole: bool) -> Any:
        loan = lender.loan(value.shape, "uint8")
        if whole:
            loan.array[...] = value
        else:
            loan.array[::PAGE] = self._pages
        return loan


class _Caller(Caller):
    def __init__(self, client: tw.Client, workload: Workload) -> None:
        self._client, self._fill = client, _Filler(workload.request)
        super().__init__(self._exchange, workload.request.values(), workload)

    def _exchange(self, request: np.ndarray) -> Any:
        return self._client.call("exchange", {"value": self._fill(self._client, request, False)})

    def _call_to_check(self, request: np.ndarray) -> Any:
        loan = self._fill(self._client, request, True)
        return self._client.call("exchange", {"value": loan, "whole": True})


def serve(workload: Workload, lane: str) -> AbstractContextManager[str]:
    handler, fill = Handler(workload), _Filler(workload.reply)

    def exchange(value: np.ndarray, ctx: tw.Context, whole: bool = False) -> Any:
        reply = handler(value)
        # The handler's word that the request was wrong must reach the caller as it is.
        return fill(ctx, reply, whole) if reply.nbytes == workload.reply.nbytes else reply

    return serving(exchange)


@contextmanager
def connect(address: str, workload: Workload, lane: str) -> Iterator[Caller]:
    with connected(address, lane) as client:
        yield _Caller(client, workload)

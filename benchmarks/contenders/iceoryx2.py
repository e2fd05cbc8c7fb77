"""iceoryx2 from Python: a request-response service of bare bytes, copied once each way.

Each side wakes the other through an event service. With `spin`, both sides poll instead, which
keeps two cores busy. With `loans`, the sender writes only a byte of every page, as ours does.
"""

import ctypes
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

import iceoryx2 as iox2
import numpy as np

from ..caller import Caller
from ..values import PAGE
from ..workloads import Handler, Payload, Workload

_BYTES = iox2.Slice[ctypes.c_uint8]


class _End:
    """One side's ports, and its way to wait for the other side."""

    def __init__(self, name: str, ours: str, theirs: str, spin: bool) -> None:
        iox2.set_log_level(iox2.LogLevel.Error)
        builder = iox2.NodeBuilder.new().signal_handling_mode(iox2.SignalHandlingMode.Disabled)
        self._node = builder.create(iox2.ServiceType.Ipc)
        self.service = self._named(name).request_response(_BYTES, _BYTES).open_or_create()
        events = [self._named(f"{name}/{side}").event().open_or_create() for side in (ours, theirs)]
        self._listener = events[0].listener_builder().create()
        self.wake_self = events[0].notifier_builder().create().notify
        self._wake_peer = events[1].notifier_builder().create().notify
        self._spin = spin

    def _named(self, name: str) -> Any:
        return self._node.service_builder(iox2.ServiceName.new(name))

    def send(self, lender: Any, value: np.ndarray, pages: np.ndarray | None) -> Any:
        loan = lender.loan_slice_uninit(value.nbytes)
        if pages is None:
            _array(loan)[...] = value
        else:
            _array(loan)[::PAGE] = pages
        sent = loan.assume_init().send()
        if not self._spin:
            self._wake_peer()
        return sent

    def receive(self, poll: Callable[[], Any]) -> Any:
        while True:
            if not self._spin:
                try:
                    self._listener.blocking_wait()
                except iox2.ListenerWaitError:  # Being suspended between turns interrupts it.
                    pass
            if message := poll():
                return message


def _array(message: Any) -> np.ndarray:
    return np.frombuffer(message.payload().as_memory_view(), np.uint8)


def _pages(payload: Payload, loans: bool) -> np.ndarray | None:
    if type(payload) is not Payload:
        raise ValueError("iceoryx2 is timed only with plain sizes")
    return np.frombuffer(payload.expected[0][0], np.uint8) if loans else None


@contextmanager
def serve(workload: Workload, spin: bool = False, loans: bool = False) -> Iterator[str]:
    name, handler, stopping = uuid.uuid4().hex, Handler(workload), Event()
    pages, end = _pages(workload.reply, loans), _End(name, "server", "client", spin)
    server = end.service.server_builder().initial_max_slice_len(workload.reply.nbytes).create()

    def answer() -> None:
        size = workload.request.nbytes
        while (request := end.receive(lambda: server.receive() or stopping.is_set())) is not True:
            value = _array(request)
            reply = handler(value[:size])
            whole = len(value) > size or reply.nbytes != workload.reply.nbytes
            end.send(request, reply, None if whole else pages)
            request.delete()

    (thread := Thread(target=answer, daemon=True)).start()
    try:
        yield name
    finally:
        stopping.set()
        end.wake_self()
        thread.join()


class _Caller(Caller):
    def __init__(self, name: str, workload: Workload, spin: bool, loans: bool) -> None:
        self._pages, self._end = (
            _pages(workload.request, loans),
            _End(name, "client", "server", spin),
        )
        builder = self._end.service.client_builder()
        self._client = builder.initial_max_slice_len(workload.request.nbytes + 1).create()
        self._held: list[Any] = []  # The last reply stays in shared memory until the next call.
        super().__init__(self._exchange, workload.request.values(), workload)

    def _exchange(self, request: np.ndarray, whole: bool = False) -> np.ndarray:
        while self._held:
            self._held.pop().delete()
        pending = self._end.send(self._client, request, None if whole else self._pages)
        self._held += pending, self._end.receive(pending.receive)
        return _array(self._held[1])

    def _call_to_check(self, request: np.ndarray) -> np.ndarray:
        """One byte too many asks for a reply that is written whole."""
        return self._exchange(np.append(request, np.uint8(0)), whole=True)


@contextmanager
def connect(
    address: str, workload: Workload, spin: bool = False, loans: bool = False
) -> Iterator[Caller]:
    yield _Caller(address, workload, spin, loans)

"""Places that a receiver prepares, and that one sender each may fill."""

import socket
import threading
import weakref
from collections.abc import Iterable
from secrets import token_bytes
from typing import Any

import numpy as np

from ..protos import tensorwire_pb2 as pb
from ..transport import builtin, dtypes
from ..transport.address import Address
from ..transport.deadline import CURRENT
from ..transport.device import CPU
from ..transport.errors import CancelledError, InvalidArgumentError, NotFoundError
from ..transport.finalizers import when_gone
from ..transport.form import UNNAMED, Form
from ..transport.gpu.devices import DEVICES
from ..transport.gpu.pool import POOL
from ..transport.interrupts import guarded
from ..transport.memory.budget import Budget
from ..transport.memory.private import PRIVATE
from ..transport.targets import Targets
from ..transport.tasks import Task
from ..transport.view import View, count_elements, parse_shape
from ..transport.workers import shielded
from .service import Service
from .stream import Stream

Shape = Iterable[int] | int


class Slot:
    """`descriptor` is the secret that lets another process fill it, once, with `tw.send`.

    `shape` is the sender's once it is filled. Dropping a slot withdraws its descriptor.
    """

    def __init__(
        self, shape: tuple[int, ...], exact: bool, dtype: dtypes.DType, form: Form, budget: Budget
    ) -> None:
        self.descriptor = b""
        self.shape = shape
        self._exact, self._dtype, self._form = exact, dtype, form
        size = count_elements(shape) * dtype.itemsize or 1
        if (device := DEVICES.resolve(form.device or CPU)) == CPU:
            self._memory = shielded(_host_memory, size, budget)
        else:
            self._memory = POOL.allocate((size,), dtypes.UINT8, device)
        self._filled: Task[None] = Task()
        self._filling = threading.Lock()  # Only the threads of calls take it.

    def _place(self, shape: tuple[int, ...], dtype: str) -> View:
        fits = len(shape) == len(self.shape) and all(map(int.__le__, shape, self.shape))
        if dtype != self._dtype.name or not (shape == self.shape if self._exact else fits):
            raise InvalidArgumentError(
                f"the slot takes {self._dtype.name} {'' if self._exact else 'up to '}{self.shape}, "
                f"not {dtype[:40]!r} {shape}"
            )
        array = np.ndarray(shape, self._dtype.numpy, self._memory.array)
        return View(array, self._dtype, self._memory.device)

    def wait(self, timeout: float | None = None) -> Any:
        """The tensor, once it has come. After a timeout the slot stays open."""
        deadline = CURRENT.get().within(timeout)
        while not self._filled.wait(deadline.nap()):
            deadline.check()
        self._filled.result()
        view = self._place(self.shape, self._dtype.name)
        view.committed = self._form.device is not None
        return guarded(self._form.present, view, UNNAMED)

    def _fill(self, items: Stream, shape: tuple[int, ...], dtype: str) -> None:
        """Senders take turns, since one that has timed out may not have let go of the slot yet."""
        deadline = CURRENT.get()
        while not self._filling.acquire(timeout=deadline.check()):
            pass
        try:
            if self._filled.done():
                raise _no_such_slot()
            place = self._place(shape, dtype)
            if items.read_as(Form(into=Targets(place))) is not place:
                raise InvalidArgumentError("no tensor came for the slot")
            deadline.check()  # A sender that has given up must find the slot still open.
            self.shape = shape
            self._filled.set_result(None)
        finally:
            self._filling.release()


def _host_memory(size: int, budget: Budget) -> View:
    reserved = budget.take([size], budget)
    try:
        return View(PRIVATE.allocate(size, size, budget), dtypes.UINT8)
    finally:
        reserved.size = 0


def _no_such_slot() -> NotFoundError:
    return NotFoundError("the descriptor has been used or withdrawn, or is not this server's")


class Slots:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._slots: dict[bytes, weakref.ref[Slot]] = {}  # By their secrets.
        service.add_builtin(builtin.FILL, self._fill)

    def expect(
        self, address: Address, shape: Shape | None, max_shape: Shape | None, dtype: Any, form: Form
    ) -> Slot:
        if (bound := shape if max_shape is None else max_shape) is None:
            raise InvalidArgumentError("a slot needs a shape or a max_shape")
        sizes, exact, budget = parse_shape(bound), max_shape is None, self._service.budget
        slot = guarded(Slot, sizes, exact, dtypes.parse(dtype), form, budget)
        if address.host in ("0.0.0.0", "::"):
            address = Address(socket.gethostname(), address.port)
        secret = token_bytes(32)
        slot.descriptor = pb.SlotDescriptor(address=str(address), secret=secret).SerializeToString()
        when_gone(slot, self._slots.pop, secret, None)
        self._slots[secret] = weakref.ref(slot)
        return slot

    def _fill(self, items: Stream, secret: bytes, shape: list[int], dtype: str) -> None:
        reference = self._slots.get(secret) if isinstance(secret, bytes) else None
        if reference is None or (slot := reference()) is None:
            raise _no_such_slot()
        slot._fill(items, parse_shape(shape), dtype if isinstance(dtype, str) else "")

    def close(self) -> None:
        for reference in list(self._slots.values()):
            if (slot := reference()) is not None:  # One that has been filled stays so.
                error = CancelledError("the server stopped before the slot was filled")
                slot._filled.set_exception(error)

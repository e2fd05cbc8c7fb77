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
from ..transport.form import UNNAMED, Form
from ..transport.gpu.devices import DEVICES
from ..transport.gpu.pool import POOL
from ..transport.memory.block import Budget
from ..transport.memory.private import PRIVATE
from ..transport.targets import Targets
from ..transport.view import View, count_elements, parse_shape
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
        size, device = (
            count_elements(shape) * dtype.itemsize or 1,
            DEVICES.resolve(form.device or CPU),
        )
        if device == CPU:
            budget.take([size])
            self._memory = View(PRIVATE.allocate(size, size, budget), dtypes.UINT8)
        else:
            self._memory = POOL.allocate((size,), dtypes.UINT8, device)
        self._filled = threading.Event()
        self._withdrawn = False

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
        if self._withdrawn:
            raise CancelledError("the server stopped before the slot was filled")
        view = self._place(self.shape, self._dtype.name)
        view.committed = self._form.device is not None
        return self._form.present(view, UNNAMED)


class Slots:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._open: weakref.WeakValueDictionary[bytes, Slot] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        service.add_builtin(builtin.FILL, self._fill)

    def expect(
        self, address: Address, shape: Shape | None, max_shape: Shape | None, dtype: Any, form: Form
    ) -> Slot:
        if (bound := shape if max_shape is None else max_shape) is None:
            raise InvalidArgumentError("a slot needs a shape or a max_shape")
        budget = self._service.budget
        slot = Slot(parse_shape(bound), max_shape is None, dtypes.parse(dtype), form, budget)
        if address.host in ("0.0.0.0", "::"):
            address = Address(socket.gethostname(), address.port)
        secret = token_bytes(32)
        slot.descriptor = pb.SlotDescriptor(address=str(address), secret=secret).SerializeToString()
        with self._lock:
            self._open[secret] = slot
        return slot

    def _fill(self, items: Stream, secret: bytes, shape: list[int], dtype: str) -> None:
        with self._lock:
            slot = self._open.pop(secret, None) if isinstance(secret, bytes) else None
        if slot is None:
            raise NotFoundError(
                "the descriptor has been used or withdrawn, or is not this server's"
            )
        try:
            place = slot._place(parse_shape(shape), dtype if isinstance(dtype, str) else "")
            if items.read_as(Form(into=Targets(place))) is not place:
                raise InvalidArgumentError("no tensor came for the slot")
        except BaseException:
            with self._lock:
                self._open[secret] = slot  # It works once, and this was not that time.
            raise
        slot.shape = place.array.shape
        slot._filled.set()

    def close(self) -> None:
        with self._lock:
            for slot in list(self._open.values()):
                slot._withdrawn = True
                slot._filled.set()

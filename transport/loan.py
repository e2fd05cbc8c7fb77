"""Memory that the peer can already see, so that sending it copies nothing."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from . import dtypes, live
from .device import CPU
from .errors import InvalidArgumentError, ResourceExhaustedError, UnsupportedError
from .form import UNNAMED, Form
from .gpu.devices import DEVICES
from .gpu.pool import POOL
from .interrupts import guarded
from .limits import SMALL, default_max_memory, format_size
from .memory.private import PRIVATE
from .resident import InGpu, InLoan, Resident
from .view import View, aligned_empty, count_elements, parse_shape

if TYPE_CHECKING:
    from .links.session import Session

_LARGEST = default_max_memory()


class Loan:
    """Fill `array`, then put the loan itself in a value. That moves it to the receiver.

    Its contents are undefined at first. One that is never sent returns by itself.
    """

    def __init__(
        self, session: "Session | None", shape: Iterable[int] | int, dtype: Any, form: Form
    ) -> None:
        if form.framework == "jax":
            raise UnsupportedError("a loan cannot be a JAX array, which nothing can write to")
        resident = guarded(_allocate, session, parse_shape(shape), dtypes.parse(dtype), form)
        self._held = [(resident, form.present(resident.view, UNNAMED))]
        self._fate = ""
        view = resident.view
        live.label(view.array, None, (view.array.shape, view.dtype), live.where())

    @property
    def array(self) -> Any:
        return self._get()[1]

    def peek(self) -> Resident:
        return self._get()[0]

    def _get(self) -> tuple[Resident, Any]:
        try:
            return self._held[0]
        except IndexError:
            raise InvalidArgumentError(f"the loan has been {self._fate}: take a new one") from None

    def end(self, fate: str) -> None:
        self._get()
        self._fate = fate
        self._held.pop()

    def close(self) -> None:
        """Return it, unless it has been sent."""
        if self._held:
            self.end("returned")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class ResultLoan(Loan):
    """A handler's. `return loan` leaves a `with` block before the loan can be sent."""

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:
            self.close()


def _allocate(
    session: "Session | None", shape: tuple[int, ...], dtype: dtypes.DType, form: Form
) -> Resident:
    size = count_elements(shape) * dtype.itemsize
    device = CPU if form.device is None else DEVICES.resolve(form.device)
    if device.index is not None and session is not None and size:
        shared, whole = session.ipc.exports.spare(device.index, size)
        array = np.ndarray(shape, dtype.numpy, whole.array)
        return InGpu(View(array, dtype, device), shared)
    if device.kind != "cpu":
        return Resident(POOL.allocate(shape, dtype, device))
    if size > _LARGEST:
        raise ResourceExhaustedError(f"a loan of {format_size(size)} does not fit in memory")
    if size < SMALL:
        array = aligned_empty(shape, dtype.numpy)
    elif session is not None and (owner := session.lent.lend(size)) is not None:
        view = View(np.ndarray(shape, dtype.numpy, owner), dtype)
        return InLoan(view, session.lent, owner.id)
    else:
        array = np.ndarray(shape, dtype.numpy, PRIVATE.allocate(size))
    array.reshape(-1).view(np.uint8).fill(0)  # It may hold what another peer sent.
    return Resident(View(array, dtype))

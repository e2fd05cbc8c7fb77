"""GPU memory that peers use in place: loans, and what a store keeps."""

import functools
import weakref

from .. import dtypes, forks
from ..device import Device
from ..dlpack import Memory
from ..errors import Error
from ..limits import MiB
from ..steward import STEWARD
from ..view import View
from ..workers import WORKERS
from . import cuda

MIN_SLAB = 2 * MiB  # The driver would share a smaller allocation's neighbours with it.


class _Local:
    """Owns the views of this process, so that it can be told when they have all gone."""

    def __init__(self, shared: "SharedGpu") -> None:
        self.shared = shared


class SharedGpu:
    """One allocation. It is freed when no view has it, and no session that exported it."""

    def __init__(self, device: int, size: int, for_loans: bool = False) -> None:
        STEWARD.start()
        self.for_loans = for_loans
        self.device, self.size = device, size + -size % MIN_SLAB
        self.pointer, self.handle = cuda.export(device, self.size)
        self._local: weakref.ref[_Local] | None = None
        free = functools.partial(WORKERS.start, functools.partial(_free, device, self.pointer))
        self._finalizer = weakref.finalize(self, STEWARD.soon, free)
        self._finalizer.atexit = False
        forks.in_child(self, lambda shared: shared._finalizer.detach())

    @property
    def has_views(self) -> bool:
        return self._local is not None and self._local() is not None

    def view(self) -> View:
        """All of its bytes."""
        local = (self._local and self._local()) or _Local(self)
        self._local = weakref.ref(local)
        place = Device((2, self.device))
        return View.of(Memory(self.pointer, (self.size,), None, dtypes.UINT8, place, False, local))


def _free(device: int, pointer: int) -> None:
    try:
        cuda.synchronize(device)
        cuda.free_export(device, pointer)
    except Error:  # CUDA has failed, and its memory is lost anyway.
        pass

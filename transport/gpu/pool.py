"""GPU and pinned memory for received tensors."""

import math
import threading
from collections import deque

from .. import forks, usage
from ..device import Device
from ..dlpack import Memory
from ..dtypes import DType
from ..errors import ResourceExhaustedError
from ..limits import MiB
from ..steward import IDLE_PERIOD, STEWARD, Chore
from ..view import View
from ..workers import WORKERS
from . import cuda

_QUARANTINE = 64 * MiB
_MAX_DEAD = 4096  # A tiny tensor takes far more than its bytes, on the GPU and on the host.


class Owner:
    __slots__ = ("label", "memory", "pool", "size")

    def __init__(self, pool: "Pool", memory: object, size: int) -> None:
        self.pool, self.memory, self.size = pool, memory, size
        pool.changes.append(size)

    def __del__(self) -> None:
        self.pool.dead.append((self.memory, self.size))
        self.pool.dead_bytes += self.size
        self.pool.changes.append(-self.size)
        self.pool.enlist()


class Pool(Chore):
    """Kernels on any stream may still use a tensor whose last reference has gone.

    So its memory is reused only after the GPU has been synchronized, which is done in batches.
    """

    kind = "gpu"

    def __init__(self) -> None:
        self.changes: deque[int] = deque()
        self._in_use = 0
        usage.register(self)
        self.dead: deque[tuple[object, int]] = deque()
        self.dead_bytes = 0  # A hint: finalizers add to it without a lock.
        self._devices: set[int] = set()
        self._recycling = threading.Lock()
        self._trim_at = 0.0
        self._used = False
        forks.in_child(self, lambda pool: setattr(pool, "enlisted", bool(pool._devices)))

    def usage(self) -> tuple[int, int]:
        with forks.LOCK:
            while self.changes:
                self._in_use += self.changes.popleft()
        return self._in_use, self.dead_bytes

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: Device) -> View:
        """Uninitialized memory on a GPU with an index, or on "cpu_pinned"."""
        STEWARD.start()
        size = max(math.prod(shape) * dtype.itemsize, 1)  # Frameworks want a real pointer.
        self._devices.add(cuda.current_device() if device.index is None else device.index)
        self._used = True
        self.usage()
        if self.dead_bytes > _QUARANTINE or len(self.dead) > _MAX_DEAD:
            self._recycle()
        try:
            pointer, memory = cuda.allocate(device.index, size)
        except ResourceExhaustedError:
            self._recycle()
            pointer, memory = cuda.allocate(device.index, size)
        owner = Owner(self, memory, size)
        return View.of(Memory(pointer, shape, None, dtype, device, False, owner))

    def _recycle(self, trim: bool = False) -> None:
        with self._recycling:
            count, self.dead_bytes = len(self.dead), 0
            for device in list(self._devices):
                cuda.synchronize(device)
            for _ in range(count):
                self.dead.popleft()
            for device in list(self._devices) if trim else ():
                cuda.trim(device)

    def tend(self, now: float) -> bool:
        if self._used or not self._trim_at:
            self._used, self._trim_at = False, now + IDLE_PERIOD
        if now < self._trim_at:
            return True
        self._trim_at = 0.0
        WORKERS.submit(self._recycle, trim=True)
        return False


POOL = Pool()

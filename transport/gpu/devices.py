"""Which GPUs this process can use. CUDA starts here, and only when a GPU is really needed."""

import threading

from .. import forks
from ..device import Device
from ..errors import Error, UnsupportedError
from . import cuda

NO_DRIVER = "there is no NVIDIA driver"
NO_CUPY = "CuPy is not installed: install tensorwire with the extra cuda12 or cuda13"


class Devices:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: tuple[list[bytes], str] | None = None

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        if self._found is not None and self._found[0]:
            self._found = [], "CUDA does not work in a process that was forked after it started"

    def _find(self) -> tuple[list[bytes], str]:
        if self._found is None:
            with self._lock:
                self._found = self._found or self._look()
        return self._found

    def _look(self) -> tuple[list[bytes], str]:
        if not cuda.has_driver():
            return [], NO_DRIVER
        if not cuda.has_cupy():
            return [], NO_CUPY
        try:
            uuids = cuda.uuids()
        except Error as error:
            return [], f"no GPU is visible ({error})"
        return uuids, "" if uuids else "no GPU is visible"

    @property
    def uuids(self) -> list[bytes]:
        """By ordinal. Processes number their GPUs differently, so only these go on the wire."""
        return self._find()[0]

    @property
    def why_none(self) -> str:
        return self._find()[1]

    def resolve(self, device: Device, origin: bytes = b"") -> Device:
        """A device that exists. A plain "cuda" is the GPU `origin`, or else the current one."""
        if device.kind == "cpu":
            return device
        uuids = self.uuids
        if not uuids:
            raise UnsupportedError(f"cannot use {device}: {self.why_none}")
        if device.is_cpu:
            return device
        if device.index is None:
            return Device((2, uuids.index(origin) if origin in uuids else cuda.current_device()))
        if device.index >= len(uuids):
            raise UnsupportedError(f"cannot use {device}: this process sees {len(uuids)} GPUs")
        return device


DEVICES = forks.in_child(Devices(), Devices.after_fork)

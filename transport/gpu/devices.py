"""Which GPUs this process can use, and which it does. CUDA starts here, when a GPU is needed."""

import contextlib

from ..device import Device, gpu_device
from ..errors import Error, UnsupportedError
from . import cuda
from .threads import on_gpu_thread

NO_DRIVER = "there is no NVIDIA driver"
NO_CUPY = "CuPy is not installed: install tensorwire with the extra cuda12 or cuda13"


class Devices:
    """A context takes hundreds of MiB, so we make one only on a GPU that is `in_use`."""

    def __init__(self) -> None:
        self._found: tuple[list[bytes], str] | None = None
        self._chosen: set[int] = set()  # Tensors have been sent from these, or asked for on them.
        self._connected: set[tuple[int, int]] = set()

    def _find(self) -> tuple[list[bytes], str]:
        if cuda.PROCESS.forked:
            return [], cuda.FORKED
        if self._found is None:
            self._found = _look()
        return self._found

    @property
    def uuids(self) -> list[bytes]:
        """By ordinal. Processes number their GPUs differently, so only these go on the wire."""
        return self._find()[0]

    @property
    def why_none(self) -> str:
        return self._find()[1]

    @property
    def any_chosen(self) -> bool:
        """This never starts CUDA."""
        return bool(self._chosen)

    def in_use(self) -> list[int]:
        """The GPUs that the user has chosen for tensors, or has a context on."""
        count = len(self.uuids)
        return [n for n in range(count) if n in self._chosen or cuda.has_context(n)]

    def current(self) -> int:
        """The thread's current GPU. A new thread's is 0, so that counts only if it is in use."""
        current, in_use = cuda.current_device(), self.in_use()
        return current if current in in_use or not in_use else in_use[0]

    def check(self, device: Device) -> None:
        """Raise unless this process has such a device."""
        if device.kind == "cpu":
            return
        if not (count := len(self.uuids)):
            raise UnsupportedError(f"cannot use {device}: {self.why_none}")
        if device.index is not None:
            if device.index >= count:
                raise UnsupportedError(f"cannot use {device}: this process sees {count} GPUs")
            self._chosen.add(device.index)

    def resolve(self, device: Device, origin: bytes = b"") -> Device:
        """A device that exists. A plain "cuda" is the GPU `origin`, or else the current one."""
        self.check(device)
        if device.is_cpu or device.index is not None:
            return device
        index = self.uuids.index(origin) if origin in self.uuids else self.current()
        self._chosen.add(index)
        return gpu_device(index)

    def reader_of(self, device: int, target: int | None) -> int:
        """The GPU whose context is to open another process's memory on `device`.

        `target` is the GPU that the bytes are for, or None for the host.
        """
        candidates = sorted(self.in_use(), key=lambda gpu: (gpu != target, gpu != device))
        for reader in candidates:
            if reader == device or cuda.can_access_peer(reader, device):
                return reader
        if candidates:
            raise UnsupportedError("the GPUs that it uses have no peer access to the sender's GPU")
        return device

    def connect(self, device: int, peer: int) -> None:
        """Enable peer access if the GPUs allow it. Without it, CUDA copies through the host."""
        if (device, peer) not in self._connected:
            self._connected.add((device, peer))
            with contextlib.suppress(Error):  # A GPU may have only so many peers.
                if cuda.can_access_peer(device, peer):
                    cuda.enable_peer_access(device, peer)


def _look() -> tuple[list[bytes], str]:
    if not cuda.has_driver():
        return [], NO_DRIVER
    if not cuda.has_cupy():
        return [], NO_CUPY
    try:
        uuids = on_gpu_thread(cuda.uuids)()  # An interrupt must not leave CuPy half imported.
    except Error as error:
        return [], f"no GPU is visible ({error})"
    return uuids, "" if uuids else "no GPU is visible"


DEVICES = Devices()

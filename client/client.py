"""The blocking client."""

import os
import weakref
from typing import Any, Self, Unpack

from ..protos import tensorwire_pb2 as pb
from ..transport import builtin
from ..transport.address import DEFAULT, Address
from ..transport.deadline import CURRENT
from ..transport.device import DeviceLike
from ..transport.errors import Error, InvalidArgumentError
from ..transport.form import Form
from ..transport.steward import STEWARD
from .call import Call, Inputs, Options
from .endpoint import Endpoint
from .lanes import LANES
from .settings import Settings

_UNARY = pb.CALL_KIND_UNSPECIFIED


class Client:
    """Made by `connect`. Threads may share it, and it survives forks, pickling and restarts."""

    def __init__(self, settings: Settings, framework: str | None, device: DeviceLike | None):
        self._form = Form(framework, device)
        self._endpoint = Endpoint(settings)
        weakref.finalize(self, STEWARD.soon, self._endpoint.close).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        device = self._form.device
        return Client, (self._endpoint.settings, self._form.framework, device and str(device))

    def call(self, method: str, inputs: Inputs = None, **options: Unpack[Options]) -> Any:
        """Run a method with `inputs` as its keyword arguments, and return its result."""
        return Call(self._endpoint, self._form, method, _UNARY, options).complete(inputs)

    def describe(self, timeout: float | None = None) -> dict[str, Any]:
        """The server's "methods", "limits", "versions" and "info"."""
        description: dict[str, Any] = self.call(builtin.DESCRIBE, timeout=timeout)
        return description

    @property
    def lane(self) -> str:
        """The name of the lane that calls take."""
        return self._endpoint.lane(CURRENT.get()).name

    @property
    def gpu_lane(self) -> str:
        """How GPU tensors travel: "cuda-ipc", or through the "host". Asking may start CUDA."""
        return "host" if self._why_no_cuda_ipc() else "cuda-ipc"

    def _why_no_cuda_ipc(self) -> str:
        return self._endpoint.lane(CURRENT.get()).why_no_cuda_ipc(CURRENT.get())

    def explain(self) -> str:
        """A line for each lane: that it is in use, or why it is not."""
        in_use, asked = self.lane, self._endpoint.settings.lane
        other = f"{in_use} is faster" if asked == "auto" else f'lane="{asked}" was asked for'
        reasons = {name: self._endpoint.reasons.get(name, other) for name in LANES}
        reasons |= {in_use: "", "cuda-ipc": self._why_no_cuda_ipc()}
        return "\n".join(
            f"{name}: not used: {reason}" if reason else f"{name}: in use"
            for name, reason in reasons.items()
        )

    def close(self) -> None:
        """Cancel the calls in flight. Tensors that were received stay valid."""
        self._endpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorwire.Client of {self._endpoint.settings.address}>"


def connect(
    address: str = DEFAULT,
    *,
    lane: str = "auto",
    framework: str | None = None,
    device: DeviceLike | None = None,
    socket_dir: str | os.PathLike[str] | None = None,
) -> Client:
    """Connect to a server, on the fastest lane that works unless `lane` names one.

    `framework` and `device` give the form of results. `socket_dir` is where this process sees
    the server's folder of that name, if the path differs.
    """
    if lane != "auto" and lane not in LANES:
        raise InvalidArgumentError(f"lane must be one of {('auto', *LANES)}, not {lane!r}")
    settings = Settings(Address.parse(address), lane, os.fspath(socket_dir or ""))
    client = Client(settings, framework, device)
    try:
        client._endpoint.lane(CURRENT.get())
    except Error as error:
        error.from_call = True
        raise
    return client

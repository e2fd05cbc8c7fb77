"""What the blocking and the asyncio client share: all that needs no waiting."""

from collections.abc import Iterable
from typing import Any

from ..protos import tensorwire_pb2 as pb
from ..transport import errors, forks
from ..transport.deadline import CURRENT
from ..transport.device import DeviceLike
from ..transport.errors import Error, InvalidArgumentError
from ..transport.finalizers import when_gone
from ..transport.form import Form
from ..transport.keywords import check_keywords
from ..transport.loan import Loan
from ..transport.steward import STEWARD
from ..transport.workers import shielded
from .admission import Admission
from .call import Call, Inputs, Options
from .lanes import LANES
from .patience import patiently
from .route import Route
from .router import Router, StoreRoute
from .settings import Addresses, ConnectOptions, Settings

Servers = tuple[Settings, ...]


class BaseClient:
    def __init__(self, servers: Servers, framework: str | None, device: DeviceLike | None):
        self._form = Form(framework, device)
        self._arguments = servers, framework, device and str(self._form.device)
        self._endpoint = Router(servers)
        self._store_route = StoreRoute(self._endpoint)
        self._abandoned_writes: dict[bytes, None] = {}  # Their ids, oldest first.
        self._admission = forks.in_child(Admission(), Admission.__init__)
        when_gone(self, STEWARD.soon, self._endpoint.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def _new_call(
        self,
        kind: pb.CallKind,
        method: str,
        inputs: Inputs,
        options: Options,
        route: Route | None = None,
    ) -> Call:
        call = Call(route or self._endpoint, self._form, kind, method, inputs, options)
        call.owner = self
        return call

    def _store_call(self, kind: pb.CallKind, method: str, inputs: Inputs, options: Options) -> Call:
        return self._new_call(kind, method, inputs, options, self._store_route)

    def _connect(self, wait: float | None) -> None:
        try:
            patiently(lambda: self._endpoint.connect(CURRENT.get()), wait)
        except Error as error:
            errors.of_call(error)
            raise

    def loan(
        self,
        shape: Iterable[int] | int,
        dtype: Any,
        framework: str | None = None,
        device: DeviceLike | None = None,
    ) -> Loan:
        """Memory that the server can already see. Fill its `array`, then send the loan."""
        lane = self._endpoint.ready_lane()
        session = None if lane is None else lane.session
        return Loan(session, shape, dtype, self._form.but(framework, device))

    @property
    def lane(self) -> str:
        """The name of the lane that calls take. With replicas, that of the nearest."""
        return self._endpoint.last_lane(CURRENT.get()).name

    @property
    def gpu_lane(self) -> str:
        """How GPU tensors travel: "cuda-ipc", or through the "host". Asking may start CUDA."""
        deadline = CURRENT.get()
        why_not = shielded(self._endpoint.last_lane(deadline).why_no_cuda_ipc, deadline)
        return "host" if why_not else "cuda-ipc"

    def lanes(self) -> dict[str, str]:
        """For each lane, why it is not used. The text is empty for those in use."""
        lane = self._endpoint.last_lane(CURRENT.get())
        asked = lane.setup.settings.lane
        other = f"{lane.name} is faster" if asked == "auto" else f'lane="{asked}" was asked for'
        reasons = {name: lane.setup.reasons.get(name, other) for name in LANES}
        return reasons | {lane.name: "", "cuda-ipc": shielded(lane.why_no_cuda_ipc, CURRENT.get())}

    def explain(self) -> str:
        """A line for each lane, and each replica: that it is in use, or why it is not."""
        lines = [
            f"{name}: not used: {reason}" if reason else f"{name}: in use"
            for name, reason in self.lanes().items()
        ]
        return "\n".join(lines + self._endpoint.explain())

    def __repr__(self) -> str:
        addresses = ", ".join(str(settings.address) for settings in self._arguments[0])
        return f"<tensorwire client of {addresses}>"


def client_arguments(
    address: Addresses, options: ConnectOptions
) -> tuple[Servers, str | None, DeviceLike | None]:
    check_keywords(options, ConnectOptions)
    if (lane := options.get("lane", "auto")) not in ("auto", *LANES):
        raise InvalidArgumentError(f"lane must be one of {('auto', *LANES)}, not {lane!r}")
    texts: Any = [address]
    if isinstance(address, Iterable) and not isinstance(address, str | bytes):
        texts = address
    if not (servers := tuple(dict.fromkeys(Settings.of(text, options) for text in texts))):
        raise InvalidArgumentError("the list of addresses is empty")
    return servers, options.get("framework"), options.get("device")

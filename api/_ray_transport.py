"""tensorwire as a Ray tensor transport: each sender has a server, from which receivers pull."""

import functools
import importlib
import secrets
import threading
from dataclasses import dataclass, field
from typing import Any, ClassVar

import ray
from ray.experimental import register_tensor_transport
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
)

from .client.client import Client, connect
from .server.server import Server
from .transport.address import Address
from .transport.errors import InvalidArgumentError, NotFoundError, UnsupportedError
from .transport.security import TLS

_NAME = "tensorwire"
_TYPES = {"torch": "Tensor", "numpy": "ndarray"}
_PULLS_AT_ONCE = 64
_registered: list[tuple[str, TLS | None, bool]] = []


@dataclass
class _Source(TensorTransportMetadata):  # type: ignore[misc]
    address: str = ""
    token: str = field(default="", repr=False)
    only_on: str = ""  # The sender's node, if no other can reach it.


class _Transport(TensorTransportManager):  # type: ignore[misc]
    framework: ClassVar[str]
    tls: ClassVar[TLS | None]
    insecure: ClassVar[bool]

    def __init__(self) -> None:
        self._objects: dict[str, list[Any]] = {}
        self._token = secrets.token_urlsafe()
        self._server: Server | None = None
        self._lock = threading.Lock()
        self._client = functools.lru_cache(64)(self._connect)

    def tensor_transport_backend(self) -> str:
        return _NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        """A pull fails by itself when either side dies, and leaves neither blocked."""

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(self, src_actor: Any, dst_actor: Any, backend: Any = None) -> Any:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Source:
        self._objects[obj_id] = rdt_object
        is_open = self.tls is not None or self.insecure
        on_gpu = any(getattr(tensor, "is_cuda", False) for tensor in rdt_object)
        # Ray pickles these several times, and pickle writes each distinct object only once.
        kinds: dict[Any, Any] = {}
        described = [(tuple(tensor.shape), tensor.dtype) for tensor in rdt_object]
        return _Source(
            [kinds.setdefault(kind, kind) for kind in described],
            "cuda" if on_gpu else "cpu",
            self._listen(ray.util.get_node_ip_address() if is_open else "127.0.0.1"),
            self._token,
            "" if is_open else ray.get_runtime_context().get_node_id(),
        )

    def _listen(self, host: str) -> str:
        with self._lock:
            if self._server is None:
                address = str(Address(host, 0))
                server = Server(address, token=self._token, tls=self.tls, insecure=self.insecure)
                server.method(self._pull, name="pull", concurrency=_PULLS_AT_ONCE)
                self._server = server.start()
            return self._server.address

    def _pull(self, key: str) -> list[Any]:
        if (tensors := self._objects.get(key)) is None:
            raise NotFoundError(f"Ray has freed the object {key}")
        return tensors

    def _connect(self, address: str, token: str) -> Client:
        return connect(
            address, token=token, tls=self.tls, insecure=self.insecure, framework=self.framework
        )

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Source,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        source = tensor_transport_metadata
        if not source.tensor_meta:
            return []
        if source.only_on and source.only_on != ray.get_runtime_context().get_node_id():
            raise UnsupportedError(
                "the tensors are on another node, and would cross the network unencrypted: "
                "pass tls=, or insecure=True, to register_transport"
            )
        client = self._client(source.address, source.token)
        return list(client.call("pull", {"key": obj_id}, into=target_buffers))

    def send_multiple_tensors(self, *arguments: Any) -> None:
        raise UnsupportedError("the receiver pulls, so there is nothing to send")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: Any) -> None:
        self._objects.pop(obj_id, None)


def register_transport(
    framework: str = "torch", *, tls: TLS | None = None, insecure: bool = False
) -> None:
    """Make `@ray.method(tensor_transport="tensorwire")` work for this framework's tensors.

    Call it in the driver, before defining such actors. Between nodes it needs `tls` or `insecure`.
    """
    if framework not in _TYPES:
        raise InvalidArgumentError(f"framework must be one of {tuple(_TYPES)}, not {framework!r}")
    if not isinstance(tls, TLS | None):
        raise InvalidArgumentError("tls must be a tensorwire.TLS")
    if _registered == [(framework, tls, insecure)]:
        return
    if _registered:
        raise InvalidArgumentError("the transport is registered already, with other arguments")
    # Ray sends the class to each actor, and makes it there without arguments.
    settings = {"framework": framework, "tls": tls, "insecure": insecure}
    manager = type("Transport", (_Transport,), settings)
    data_type = getattr(importlib.import_module(framework), _TYPES[framework])
    register_tensor_transport(_NAME, ["cpu", "cuda"], manager, data_type)
    _registered.append((framework, tls, insecure))

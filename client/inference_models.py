"""Asking a server of the Open Inference Protocol what it is, and which models it has."""

from collections.abc import Iterable
from typing import Any, TypeVar

from google.protobuf.message import Message as Proto

from ..protos import inference_pb2 as oip
from ..transport import inference_wire as wire
from ..transport.deadline import Deadline
from ..transport.errors import NotFoundError, UnsupportedError, printable
from ..transport.inference_tensors import BY_DATATYPE
from .channel import Channel, ask

P = TypeVar("P", bound=Proto)

_SECONDS = 30.0  # For each answer. No model runs to give it.


def _ask(
    channel: Channel, call: str, request: Proto | None, kind: type[P], deadline: Deadline
) -> P:
    data = b"" if request is None else request.SerializeToString()
    return wire.parse(
        kind, ask(channel, f"/{wire.SERVICE}/{call}", data, deadline.within(_SECONDS))
    )


def identify(channel: Channel, deadline: Deadline) -> oip.ServerMetadataResponse:
    return _ask(channel, "ServerMetadata", None, oip.ServerMetadataResponse, deadline)


def describe(channel: Channel, deadline: Deadline) -> dict[str, Any]:
    """In the form of our own servers' description."""
    server = identify(channel, deadline)
    info: dict[str, Any] = {"server": printable(server.name), "extensions": server.extensions[:]}
    ready = oip.RepositoryIndexRequest(ready=True)
    try:
        index = _ask(channel, "RepositoryIndex", ready, oip.RepositoryIndexResponse, deadline)
    except UnsupportedError:  # It is not in the standard.
        index, info["note"] = oip.RepositoryIndexResponse(), "the server does not list its models"
    methods = {}
    for name in dict.fromkeys(model.name for model in index.models):
        try:
            methods[name] = _describe_model(channel, oip.ModelName(name=name), deadline)
        except NotFoundError:  # It has been unloaded since.
            pass
    return {
        "methods": methods,
        "limits": {"max_memory": wire.MAX_MESSAGE},
        "versions": {"protocol": "Open Inference Protocol", "server": printable(server.version)},
        "info": info,
    }


def _describe_model(channel: Channel, model: oip.ModelName, deadline: Deadline) -> dict[str, Any]:
    metadata = _ask(channel, "ModelMetadata", model, oip.ModelMetadataResponse, deadline)
    try:
        config = _ask(channel, "ModelConfig", model, oip.ModelConfigResponse, deadline).config
    except UnsupportedError:  # Nor is this.
        config = oip.ModelConfig()
    optional = {tensor.name for tensor in config.input if tensor.optional}
    return {
        "doc": "",
        "kind": "stream" if config.model_transaction_policy.decoupled else "call",
        "inputs": {
            name: {"required": name not in optional} | spec
            for name, spec in _specs(metadata.inputs).items()
        },
        "any_inputs": False,
        "outputs": _specs(metadata.outputs),
        **dict.fromkeys(("framework", "device", "concurrency", "max_queue")),
    }


def _specs(tensors: Iterable[oip.TensorMetadata]) -> dict[str, dict[str, Any]]:
    names = {datatype: dtype.name for datatype, dtype in BY_DATATYPE.items()}
    return {
        tensor.name: {
            "dtype": names.get(tensor.datatype, tensor.datatype),
            "shape": tensor.shape[:],
        }
        for tensor in tensors
    }

"""The gRPC service of the Open Inference Protocol, where each method is a model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import grpc
from google.protobuf.message import Message as Proto

from ..protos import inference_pb2 as oip
from ..transport import inference_wire as wire
from ..transport.errors import (
    Error,
    NotFoundError,
    UnavailableError,
    UnsupportedError,
    status,
    summary,
)
from ..transport.inference_tensors import datatype
from ..transport.version import VERSION
from .declared import Spec
from .inference_call import MODEL_VERSION, NO_REGIONS, InferenceCall, check_version
from .inference_stream import InferenceStream
from .method import Method
from .service import Service


class InferenceFront:
    def __init__(self, service: Service) -> None:
        self._service = service
        questions: dict[str, Callable[[bytes], Proto]] = {
            "ServerLive": lambda _: oip.Verdict(yes=True),
            "ServerReady": lambda _: oip.Verdict(yes=not service.draining),
            "ServerMetadata": _server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "RepositoryIndex": self._index,
        }
        for memory in ("System", "Cuda"):
            for verb in ("Status", "Register", "Unregister"):
                questions[f"{memory}SharedMemory{verb}"] = _refuse_regions
        self.handlers: dict[str, Any] = {
            **{name: _handler(answer) for name, answer in questions.items()},
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }

    def infer(self, data: bytes, context: Any) -> bytes:
        call = InferenceCall(self._service, data, context, streamed=False)
        (reply,) = call.replies()
        if call.error is not None:
            raise summary(call.error)
        return reply.head

    def _stream(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        return iter(InferenceStream(self._service, requests, context))

    def _find(self, data: bytes) -> Method:
        model = wire.parse(oip.ModelName, data)
        method = self._service.find(model.name)
        check_version(model.name, model.version)
        return method

    def _model_ready(self, data: bytes) -> Proto:
        try:
            self._find(data)
        except (NotFoundError, UnavailableError):
            return oip.Verdict(yes=False)
        return oip.Verdict(yes=True)

    def _model_metadata(self, data: bytes) -> Proto:
        method = self._find(data)
        return oip.ModelMetadataResponse(
            name=method.name,
            versions=[MODEL_VERSION],
            platform=wire.OUR_NAME,
            inputs=_metadata(method.input_specs),
            outputs=_metadata(method.output_specs),
        )

    def _model_config(self, data: bytes) -> Proto:
        method = self._find(data)
        config = oip.ModelConfig(name=method.name, platform=wire.OUR_NAME, backend=wire.OUR_NAME)
        config.model_transaction_policy.decoupled = method.verb != "call"
        for name, spec in method.input_specs.items():
            config.input.add(**_configured(name, spec), optional=name not in method.required)
        for name, spec in method.output_specs.items():
            config.output.add(**_configured(name, spec))
        return oip.ModelConfigResponse(config=config)

    def _index(self, data: bytes) -> Proto:
        index = oip.RepositoryIndexResponse()
        for name in self._service.own_methods():
            index.models.add(name=name, version=MODEL_VERSION, state="READY")
        return index


def _handler(answer: Callable[[bytes], Proto]) -> Any:
    def handle(data: bytes, context: Any) -> Any:
        try:
            return answer(data).SerializeToString()
        except Error as error:
            context.abort(*status(error))

    return grpc.unary_unary_rpc_method_handler(handle)


def _server_metadata(data: bytes) -> Proto:
    extensions = ["model_configuration", "parameters"]
    return oip.ServerMetadataResponse(name=wire.OUR_NAME, version=VERSION, extensions=extensions)


def _refuse_regions(data: bytes) -> Proto:
    raise UnsupportedError(NO_REGIONS)


def _metadata(specs: Mapping[str, Spec]) -> list[oip.TensorMetadata]:
    return [
        oip.TensorMetadata(name=name, datatype=datatype(spec.dtype), shape=spec.shape)
        for name, spec in specs.items()
    ]


def _configured(name: str, spec: Spec) -> dict[str, Any]:
    return {"name": name, "data_type": f"DATA_TYPE_{datatype(spec.dtype)}", "dims": spec.shape}

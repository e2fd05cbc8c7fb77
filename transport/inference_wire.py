"""Messages of the Open Inference Protocol as bytes.

Protobuf would copy raw contents twice each way, so those fields are cut out and joined by hand.
"""

from collections.abc import Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto

from ..protos import inference_pb2 as oip
from .errors import InvalidArgumentError, ResourceExhaustedError
from .limits import MAX_TENSORS, SMALL, GiB, format_size
from .links.grpc import check_frame

SERVICE = "inference.GRPCInferenceService"
OUR_NAME = "tensorwire"  # In the metadata of our servers.
MAX_MESSAGE = 2 * GiB - 1

# Parameters and a header that Triton gives a meaning.
FINAL = "triton_final_response"
WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"
ERRORS_END_STREAM = "triton_grpc_error"

RAW_INPUTS = oip.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
RAW_OUTPUTS = oip.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
STREAMED = oip.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER

_DELIMITED = 2

Buffer = bytes | memoryview
P = TypeVar("P", bound=Proto)


def parse(kind: type[P], data: Buffer) -> P:
    check_frame(len(data))
    try:
        return kind.FromString(bytes(data))
    except DecodeError:
        raise InvalidArgumentError(f"the peer's {kind.__name__} does not parse") from None


def cut(kind: type[P], number: int, data: Buffer) -> tuple[P, Sequence[Buffer]]:
    """A message, and each occurrence of its bytes field with this number."""
    if len(data) >= SMALL and (found := _scan(memoryview(data), number)):
        return parse(kind, found[0]), found[1]
    message = parse(kind, data)
    return message, getattr(message, kind.DESCRIPTOR.fields_by_number[number].name)[:]


def unwrap(data: bytes) -> tuple[str, Buffer]:
    """The error message of a ModelStreamInferResponse, and its response, still serialized."""
    found = _scan(memoryview(data), STREAMED)
    if found and len(found[1]) == 1:
        return parse(oip.ModelStreamInferResponse, found[0]).error_message, found[1][0]
    whole = parse(oip.ModelStreamInferResponse, data)
    return whole.error_message, whole.infer_response.SerializeToString()


def _scan(data: memoryview, number: int) -> tuple[bytes, list[Buffer]] | None:
    """All other fields, and the contents of this one. None leaves the unusual to protobuf."""
    others: list[Buffer] = []
    wanted: list[Buffer] = []
    at = 0
    while at < len(data):
        start, tag = at, data[at]
        if tag & 0x87 != _DELIMITED or len(others) + len(wanted) > 4 * MAX_TENSORS:
            return None
        size = 0
        for shift, byte in enumerate(data[at + 1 : at + 6]):
            size |= (byte & 0x7F) << 7 * shift
            if byte < 0x80:
                break
        else:
            return None
        at += shift + 2 + size
        if at > len(data):
            return None
        if tag >> 3 == number:
            wanted.append(data[at - size : at])
        else:
            others.append(data[start:at])
    return b"".join(others), wanted


def field(number: int, pieces: Sequence[Buffer]) -> list[Buffer]:
    """The pieces of a field whose content is `pieces`."""
    size, prefix = sum(map(len, pieces)), [number << 3 | _DELIMITED]
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes((*prefix, size)), *pieces]


def check_size(size: int) -> None:
    if size > MAX_MESSAGE:
        raise ResourceExhaustedError(
            f"{format_size(size)} do not fit in one message of the Open Inference Protocol, "
            "which holds under 2 GiB: use tensorwire on both sides"
        )


def join(pieces: Sequence[Buffer]) -> bytes:
    check_size(sum(map(len, pieces)))
    return b"".join(pieces)

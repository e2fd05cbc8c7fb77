from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    DTYPE_BOOL: _ClassVar[DType]
    DTYPE_INT8: _ClassVar[DType]
    DTYPE_INT16: _ClassVar[DType]
    DTYPE_INT32: _ClassVar[DType]
    DTYPE_INT64: _ClassVar[DType]
    DTYPE_UINT8: _ClassVar[DType]
    DTYPE_UINT16: _ClassVar[DType]
    DTYPE_UINT32: _ClassVar[DType]
    DTYPE_UINT64: _ClassVar[DType]
    DTYPE_FLOAT16: _ClassVar[DType]
    DTYPE_FLOAT32: _ClassVar[DType]
    DTYPE_FLOAT64: _ClassVar[DType]
    DTYPE_BFLOAT16: _ClassVar[DType]
    DTYPE_COMPLEX64: _ClassVar[DType]
    DTYPE_COMPLEX128: _ClassVar[DType]
    DTYPE_BYTES: _ClassVar[DType]
    DTYPE_TEXT: _ClassVar[DType]
    DTYPE_FLOAT8_E3M4: _ClassVar[DType]
    DTYPE_FLOAT8_E4M3: _ClassVar[DType]
    DTYPE_FLOAT8_E4M3B11FNUZ: _ClassVar[DType]
    DTYPE_FLOAT8_E4M3FN: _ClassVar[DType]
    DTYPE_FLOAT8_E4M3FNUZ: _ClassVar[DType]
    DTYPE_FLOAT8_E5M2: _ClassVar[DType]
    DTYPE_FLOAT8_E5M2FNUZ: _ClassVar[DType]
    DTYPE_FLOAT8_E8M0FNU: _ClassVar[DType]

class CallKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CALL_KIND_UNSPECIFIED: _ClassVar[CallKind]
    CALL_KIND_STREAM: _ClassVar[CallKind]
    CALL_KIND_DUPLEX: _ClassVar[CallKind]

class FallbackReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FALLBACK_REASON_UNSPECIFIED: _ClassVar[FallbackReason]
    FALLBACK_REASON_NOT_OFFERED: _ClassVar[FallbackReason]
    FALLBACK_REASON_UNREACHABLE: _ClassVar[FallbackReason]
    FALLBACK_REASON_WRONG_PEER: _ClassVar[FallbackReason]
DTYPE_UNSPECIFIED: DType
DTYPE_BOOL: DType
DTYPE_INT8: DType
DTYPE_INT16: DType
DTYPE_INT32: DType
DTYPE_INT64: DType
DTYPE_UINT8: DType
DTYPE_UINT16: DType
DTYPE_UINT32: DType
DTYPE_UINT64: DType
DTYPE_FLOAT16: DType
DTYPE_FLOAT32: DType
DTYPE_FLOAT64: DType
DTYPE_BFLOAT16: DType
DTYPE_COMPLEX64: DType
DTYPE_COMPLEX128: DType
DTYPE_BYTES: DType
DTYPE_TEXT: DType
DTYPE_FLOAT8_E3M4: DType
DTYPE_FLOAT8_E4M3: DType
DTYPE_FLOAT8_E4M3B11FNUZ: DType
DTYPE_FLOAT8_E4M3FN: DType
DTYPE_FLOAT8_E4M3FNUZ: DType
DTYPE_FLOAT8_E5M2: DType
DTYPE_FLOAT8_E5M2FNUZ: DType
DTYPE_FLOAT8_E8M0FNU: DType
CALL_KIND_UNSPECIFIED: CallKind
CALL_KIND_STREAM: CallKind
CALL_KIND_DUPLEX: CallKind
FALLBACK_REASON_UNSPECIFIED: FallbackReason
FALLBACK_REASON_NOT_OFFERED: FallbackReason
FALLBACK_REASON_UNREACHABLE: FallbackReason
FALLBACK_REASON_WRONG_PEER: FallbackReason

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "part", "offset", "size", "gpu", "committed", "weak_type")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    WEAK_TYPE_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    part: int
    offset: int
    size: int
    gpu: bytes
    committed: str
    weak_type: bool
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., part: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., gpu: _Optional[bytes] = ..., committed: _Optional[str] = ..., weak_type: bool = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("name", "index", "tensor", "boolean", "integer", "real", "text", "binary", "list", "tuple", "mapping", "big_integer", "long_text", "long_binary", "run", "rows", "lists", "tuples", "pairs", "mixed")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    BOOLEAN_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    BINARY_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    MAPPING_FIELD_NUMBER: _ClassVar[int]
    BIG_INTEGER_FIELD_NUMBER: _ClassVar[int]
    LONG_TEXT_FIELD_NUMBER: _ClassVar[int]
    LONG_BINARY_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LISTS_FIELD_NUMBER: _ClassVar[int]
    TUPLES_FIELD_NUMBER: _ClassVar[int]
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    MIXED_FIELD_NUMBER: _ClassVar[int]
    name: str
    index: int
    tensor: Tensor
    boolean: bool
    integer: int
    real: float
    text: str
    binary: bytes
    list: Values
    tuple: Values
    mapping: Values
    big_integer: bytes
    long_text: Tensor
    long_binary: Tensor
    run: Tensor
    rows: Values
    lists: Values
    tuples: Values
    pairs: Values
    mixed: Values
    def __init__(self, name: _Optional[str] = ..., index: _Optional[int] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., boolean: bool = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., text: _Optional[str] = ..., binary: _Optional[bytes] = ..., list: _Optional[_Union[Values, _Mapping]] = ..., tuple: _Optional[_Union[Values, _Mapping]] = ..., mapping: _Optional[_Union[Values, _Mapping]] = ..., big_integer: _Optional[bytes] = ..., long_text: _Optional[_Union[Tensor, _Mapping]] = ..., long_binary: _Optional[_Union[Tensor, _Mapping]] = ..., run: _Optional[_Union[Tensor, _Mapping]] = ..., rows: _Optional[_Union[Values, _Mapping]] = ..., lists: _Optional[_Union[Values, _Mapping]] = ..., tuples: _Optional[_Union[Values, _Mapping]] = ..., pairs: _Optional[_Union[Values, _Mapping]] = ..., mixed: _Optional[_Union[Values, _Mapping]] = ...) -> None: ...

class Values(_message.Message):
    __slots__ = ("items", "torch_metadata")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    TORCH_METADATA_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Value]
    torch_metadata: str
    def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., torch_metadata: _Optional[str] = ...) -> None: ...

class TraceContext(_message.Message):
    __slots__ = ("traceparent", "tracestate", "baggage")
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    BAGGAGE_FIELD_NUMBER: _ClassVar[int]
    traceparent: str
    tracestate: str
    baggage: str
    def __init__(self, traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ..., baggage: _Optional[str] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("method", "inputs", "id", "timeout", "outputs", "metadata", "trace", "kind", "on_host")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    METHOD_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ON_HOST_FIELD_NUMBER: _ClassVar[int]
    method: str
    inputs: _containers.RepeatedCompositeFieldContainer[Value]
    id: str
    timeout: float
    outputs: Values
    metadata: _containers.ScalarMap[str, str]
    trace: TraceContext
    kind: CallKind
    on_host: bool
    def __init__(self, method: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., id: _Optional[str] = ..., timeout: _Optional[float] = ..., outputs: _Optional[_Union[Values, _Mapping]] = ..., metadata: _Optional[_Mapping[str, str]] = ..., trace: _Optional[_Union[TraceContext, _Mapping]] = ..., kind: _Optional[_Union[CallKind, str]] = ..., on_host: bool = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("value", "last")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    value: Value
    last: bool
    def __init__(self, value: _Optional[_Union[Value, _Mapping]] = ..., last: bool = ...) -> None: ...

class Response(_message.Message):
    __slots__ = ("id", "outputs", "error", "last", "queued")
    ID_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    id: str
    outputs: Value
    error: Error
    last: bool
    queued: float
    def __init__(self, id: _Optional[str] = ..., outputs: _Optional[_Union[Value, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., last: bool = ..., queued: _Optional[float] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "may_have_run", "type")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MAY_HAVE_RUN_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    may_have_run: bool
    type: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., may_have_run: bool = ..., type: _Optional[str] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("size",)
    SIZE_FIELD_NUMBER: _ClassVar[int]
    size: int
    def __init__(self, size: _Optional[int] = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("block", "sizes")
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    block: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, block: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("request", "item", "response", "window", "parts", "repeats", "tail", "geometry", "inline", "body")
    class RepeatsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ITEM_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    TAIL_FIELD_NUMBER: _ClassVar[int]
    GEOMETRY_FIELD_NUMBER: _ClassVar[int]
    INLINE_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    request: Request
    item: Item
    response: Response
    window: Window
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    repeats: _containers.ScalarMap[int, int]
    tail: bytes
    geometry: bytes
    inline: bytes
    body: bytes
    def __init__(self, request: _Optional[_Union[Request, _Mapping]] = ..., item: _Optional[_Union[Item, _Mapping]] = ..., response: _Optional[_Union[Response, _Mapping]] = ..., window: _Optional[_Union[Window, _Mapping]] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., repeats: _Optional[_Mapping[int, int]] = ..., tail: _Optional[bytes] = ..., geometry: _Optional[bytes] = ..., inline: _Optional[bytes] = ..., body: _Optional[bytes] = ...) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("protocol", "fallbacks")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    fallbacks: _containers.RepeatedCompositeFieldContainer[Fallback]
    def __init__(self, protocol: _Optional[int] = ..., fallbacks: _Optional[_Iterable[_Union[Fallback, _Mapping]]] = ...) -> None: ...

class Fallback(_message.Message):
    __slots__ = ("lane", "reason")
    LANE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    lane: str
    reason: FallbackReason
    def __init__(self, lane: _Optional[str] = ..., reason: _Optional[_Union[FallbackReason, str]] = ...) -> None: ...

class ConnectResponse(_message.Message):
    __slots__ = ("protocol", "max_memory", "ticket", "secret", "lanes", "counts_fallbacks")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    MAX_MEMORY_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    max_memory: int
    ticket: bytes
    secret: bytes
    lanes: _containers.RepeatedCompositeFieldContainer[LaneOffer]
    counts_fallbacks: bool
    def __init__(self, protocol: _Optional[int] = ..., max_memory: _Optional[int] = ..., ticket: _Optional[bytes] = ..., secret: _Optional[bytes] = ..., lanes: _Optional[_Iterable[_Union[LaneOffer, _Mapping]]] = ..., counts_fallbacks: bool = ...) -> None: ...

class LaneOffer(_message.Message):
    __slots__ = ("lane", "refusal", "socket_name", "socket_dir", "port", "tls", "workers")
    LANE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SOCKET_NAME_FIELD_NUMBER: _ClassVar[int]
    SOCKET_DIR_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    lane: str
    refusal: str
    socket_name: str
    socket_dir: str
    port: int
    tls: bool
    workers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, lane: _Optional[str] = ..., refusal: _Optional[str] = ..., socket_name: _Optional[str] = ..., socket_dir: _Optional[str] = ..., port: _Optional[int] = ..., tls: bool = ..., workers: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("ticket", "nonce", "proof", "session")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    nonce: bytes
    proof: bytes
    session: bytes
    def __init__(self, ticket: _Optional[bytes] = ..., nonce: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., session: _Optional[bytes] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("added", "dropped", "freed", "gpu", "sealed_size")
    ADDED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    SEALED_SIZE_FIELD_NUMBER: _ClassVar[int]
    added: int
    dropped: int
    freed: _containers.RepeatedScalarFieldContainer[int]
    gpu: GpuNotice
    sealed_size: int
    def __init__(self, added: _Optional[int] = ..., dropped: _Optional[int] = ..., freed: _Optional[_Iterable[int]] = ..., gpu: _Optional[_Union[GpuNotice, _Mapping]] = ..., sealed_size: _Optional[int] = ...) -> None: ...

class GpuNotice(_message.Message):
    __slots__ = ("added", "freed", "dropped", "closed", "test", "answer")
    ADDED_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    TEST_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    added: Slab
    freed: int
    dropped: int
    closed: int
    test: GpuTest
    answer: GpuAnswer
    def __init__(self, added: _Optional[_Union[Slab, _Mapping]] = ..., freed: _Optional[int] = ..., dropped: _Optional[int] = ..., closed: _Optional[int] = ..., test: _Optional[_Union[GpuTest, _Mapping]] = ..., answer: _Optional[_Union[GpuAnswer, _Mapping]] = ...) -> None: ...

class Slab(_message.Message):
    __slots__ = ("number", "gpu", "handle")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    number: int
    gpu: bytes
    handle: bytes
    def __init__(self, number: _Optional[int] = ..., gpu: _Optional[bytes] = ..., handle: _Optional[bytes] = ...) -> None: ...

class GpuTest(_message.Message):
    __slots__ = ("block", "process", "pid_namespace")
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    PID_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    block: int
    process: bytes
    pid_namespace: int
    def __init__(self, block: _Optional[int] = ..., process: _Optional[bytes] = ..., pid_namespace: _Optional[int] = ...) -> None: ...

class GpuAnswer(_message.Message):
    __slots__ = ("block", "pattern", "refusal", "is_lasting")
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    IS_LASTING_FIELD_NUMBER: _ClassVar[int]
    block: int
    pattern: bytes
    refusal: str
    is_lasting: bool
    def __init__(self, block: _Optional[int] = ..., pattern: _Optional[bytes] = ..., refusal: _Optional[str] = ..., is_lasting: bool = ...) -> None: ...

class SlotDescriptor(_message.Message):
    __slots__ = ("address", "secret")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    address: str
    secret: bytes
    def __init__(self, address: _Optional[str] = ..., secret: _Optional[bytes] = ...) -> None: ...

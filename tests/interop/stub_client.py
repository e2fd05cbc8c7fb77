"""A client written from docs/wire-format.md, with generated stubs and gRPC's default limits.

It runs where tensorwire is not installed: python stub_client.py ADDRESS
"""

import random
import struct
import sys

import grpc
import tensorwire_pb2 as pb
import tensorwire_pb2_grpc

CHUNK = 1 << 20
stub = tensorwire_pb2_grpc.TensorwireServiceStub(grpc.insecure_channel(sys.argv[1]))


def call(method, *inputs):
    return stub.Call(pb.Request(method=method, inputs=inputs)).outputs


def responses(frames):
    """Each response, with the bytes that its tensors' `part` numbers refer to."""
    for frame in frames:
        body = bytearray(frame.body)
        while len(body) < sum(part.size for part in frame.parts):
            body += next(frames).body
        parts = [frame.inline]
        for part in frame.parts:
            parts.append(bytes(body[: part.size]))
            del body[: part.size]
        yield frame.response, parts


def data_of(tensor, parts, size):
    return parts[tensor.part][tensor.offset : tensor.offset + size]


def invoke(method, *inputs):
    request = pb.Request(method=method, inputs=inputs, kind=pb.CALL_KIND_STREAM)
    return responses(stub.Invoke(pb.Frame(request=request)))


x = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=[4], data=struct.pack("<4f", 1, 2, 3, 4))
reply = stub.Call(pb.Request(method="negate", id="mine", inputs=[pb.Value(name="x", tensor=x)]))
print("call", reply.id, struct.unpack("<4f", reply.outputs.tensor.data))

try:
    call("absent")
except grpc.RpcError as error:
    print("error", error.code().name)

x = pb.Tensor(dtype=pb.DTYPE_INT32, shape=[2], data=struct.pack("<2i", 7, 8))
for response, parts in invoke("each", pb.Value(name="x", tensor=x)):
    items = response.outputs.mapping.items
    print("item", [data_of(item.tensor, parts, 4)[0] for item in items], response.last)

frames = [pb.Frame(request=pb.Request(method="totals", kind=pb.CALL_KIND_DUPLEX))]
frames += [pb.Frame(item=pb.Item(value=pb.Value(integer=n), last=n == 2)) for n in (1, 2)]
print("duplex", [frame.response.outputs.integer for frame in stub.Exchange(iter(frames))][:2])

key = pb.Value(name="key", text="stubs")
data = random.randbytes(9 * CHUNK + 1)
large = pb.Value(name="value", tensor=pb.Tensor(dtype=pb.DTYPE_UINT8, shape=[len(data)], part=1))
request = pb.Request(method="tensorwire.put", inputs=[key, large])
frames = [pb.Frame(request=request, parts=[pb.Part(size=len(data))])]
frames += [pb.Frame(body=data[at : at + CHUNK]) for at in range(0, len(data), CHUNK)]
((response, _),) = responses(stub.Exchange(iter(frames)))
version = response.outputs.integer
((response, parts),) = invoke("tensorwire.get", key)
got = {item.name: item for item in response.outputs.mapping.items}
same = data_of(got["value"].tensor, parts, len(data)) == data
print("store", got["version"].integer == version > 0, same)
change, _ = next(invoke("tensorwire.watch", key))
print("watch", "stubs" in str(change), "keys", "stubs" in str(call("tensorwire.keys")))
call("tensorwire.delete", key)
print("deleted", "stubs" not in str(call("tensorwire.keys")))

// Calls a tensorwire server with nothing but its .proto file. See docs/wire-format.md.
//
//   python server.py &
//   npm install && node client.js [ADDRESS]
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../protos/tensorwire.proto", import.meta.url));
const definition = protoLoader.loadSync(proto, { longs: Number, enums: String });
const { TensorwireService } = grpc.loadPackageDefinition(definition).tensorwire.v1;
const client = new TensorwireService(
  process.argv[2] ?? "127.0.0.1:7878",
  grpc.credentials.createInsecure(),
  { "grpc.max_receive_message_length": 64 << 20 }, // For Call. Frames fit gRPC's default.
);

function toTensor(floats) {
  const data = Buffer.from(floats.buffer, floats.byteOffset, floats.byteLength);
  return { dtype: "DTYPE_FLOAT32", shape: [floats.length], data };
}

// It copies, because a Float32Array must be aligned.
const toFloats = (tensor) => new Float32Array(new Uint8Array(tensor.data).buffer);
const item = (value, name) => value.mapping.items.find((each) => each.name === name);

// One request and one response, each tensor with its own data.
async function call(method, inputs) {
  const response = await promisify(client.Call).call(client, { method, inputs });
  return response.outputs;
}

// Yields each item of a stream. These have no tensors, so each is one frame with no body.
async function* stream(method, inputs) {
  const request = { method, inputs, kind: "CALL_KIND_STREAM" };
  for await (const { response } of client.Invoke({ request })) {
    if (response.error) throw new Error(response.error.message);
    if (response.outputs) yield response.outputs;
  }
}

const small = toTensor(Float32Array.of(1, 2, 3));
const scaled = await call("scale", [{ name: "x", tensor: small }, { name: "factor", real: 10 }]);
console.log("scaled:", ...toFloats(item(scaled, "y").tensor));

for await (const word of stream("words", [{ name: "text", text: "one at a time" }])) {
  console.log("word:", word.text);
}

const large = Float32Array.from({ length: 2 << 20 }, (_, index) => index);
const key = { name: "key", text: "weights" };
const version = await call("tensorwire.put", [key, { name: "value", tensor: toTensor(large) }]);
const back = toFloats(item(await call("tensorwire.get", [key]), "value").tensor);
const same = back.length === large.length && back.every((value, index) => value === large[index]);
console.log(`version ${version.integer}: ${back.byteLength >> 20} MiB, unchanged: ${same}`);

client.close();

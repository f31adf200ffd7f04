// Streams one answer. docs/other-languages.md has the commands that make `proto/` and run this.
//   node stream.js HOST:PORT PROMPT [MAX_TOKENS]
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const [address, prompt, maxTokens = "64"] = process.argv.slice(2);

const schema = loader.loadSync("grpc_service.proto", { includeDirs: ["proto"], keepCase: true });
const { GRPCInferenceService } = grpc.loadPackageDefinition(schema).inference;
// With TLS, use grpc.credentials.createSsl().
const client = new GRPCInferenceService(address, grpc.credentials.createInsecure());

const metadata = new grpc.Metadata();
if (process.env.TRITON_VLLM_API_KEY) {
  metadata.set("authorization", `Bearer ${process.env.TRITON_VLLM_API_KEY}`);
}

function textTensor(name, text) {
  return { name, datatype: "BYTES", shape: [1], contents: { bytes_contents: [Buffer.from(text)] } };
}

// Each string of an output follows its length, which is four bytes, little-endian.
function firstString(raw) {
  return raw.toString("utf8", 4, 4 + raw.readUInt32LE(0));
}

function fail(message) {
  console.error(message);
  process.exitCode = 1;
}

const call = client.ModelStreamInfer(metadata);
call.on("error", (error) => fail(error.message));
call.on("data", ({ error_message: error, infer_response: response }) => {
  if (error) fail(error);
  const place = response?.outputs?.findIndex((output) => output.name === "text_output") ?? -1;
  if (place >= 0) process.stdout.write(firstString(response.raw_output_contents[place]));
  // A service would keep the call open, and tell its requests apart by `response.id`.
  if (error || response.parameters?.triton_final_response?.bool_param) call.end();
});
call.on("end", () => console.log());

call.write({
  model_name: "vllm_model",
  id: "1",
  parameters: { triton_enable_empty_final_response: { bool_param: true } },
  inputs: [
    textTensor("text_input", prompt),
    textTensor("sampling_parameters", JSON.stringify({ max_tokens: Number(maxTokens), temperature: 0 })),
    { name: "stream", datatype: "BOOL", shape: [1], contents: { bool_contents: [true] } },
  ],
});

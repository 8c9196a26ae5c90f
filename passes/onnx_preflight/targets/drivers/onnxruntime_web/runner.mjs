// Runs models in onnxruntime-web, under Node or in a page, on the commands of server.py.

const inPage = typeof window !== "undefined";
const server = inPage
  ? new URL(".", location.href).href
  : (await import("node:fs")).readFileSync(new URL("address", process.argv[2]), "utf8");

const ARRAYS = {
  bool: Uint8Array,
  int8: Int8Array,
  uint8: Uint8Array,
  int16: Int16Array,
  uint16: Uint16Array,
  int32: Int32Array,
  uint32: Uint32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
  float16: globalThis.Float16Array ?? Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
};

let ort, provider, session;

// The runtime's own log names the cause of a failure, where its exception may be a mere number.
let log = [];
for (const level of ["log", "info", "warn", "error"]) {
  console[level] = (...parts) => log.push(parts.join(" "));
}

async function download(file) {
  const response = await fetch(server + file);
  return new Uint8Array(await response.arrayBuffer());
}

async function receive({ type, dims, file, strings }) {
  return new ort.Tensor(type, strings ?? new ARRAYS[type]((await download(file)).buffer), dims);
}

async function send({ type, dims, data }, number) {
  if (type === "string") return { type, dims, strings: data };
  const file = `output/${number}`;
  const body = new Uint8Array(data.buffer, data.byteOffset, data.byteLength).slice();
  await fetch(server + file, { method: "PUT", body });
  return { type, dims, file };
}

const commands = {
  async start(command) {
    provider = command.provider;
    if (provider === "webgpu" && !(await navigator.gpu?.requestAdapter())) {
      throw new Error("this Chromium offers no WebGPU");
    }
    ort = await import(inPage ? `${server}dist/${command.build}` : process.argv[3]);
    ort.env.wasm.numThreads = 1;
    return {};
  },

  async reload() {
    location.reload();
    await new Promise(() => {}); // the next command is for the next page
  },

  async load({ data, verbose }) {
    await session?.release();
    session = undefined;
    const externalData = [];
    for (const { path, file } of data) externalData.push({ path, data: await download(file) });
    session = await ort.InferenceSession.create(await download("model"), {
      executionProviders: [provider],
      externalData,
      logSeverityLevel: verbose ? 0 : 3,
    });
    return { log };
  },

  async run({ feed, outputs }) {
    const tensors = {};
    for (const [name, tensor] of Object.entries(feed)) tensors[name] = await receive(tensor);
    const results = await session.run(tensors, outputs);
    return { results: await Promise.all(outputs.map((name, index) => send(results[name], index))) };
  },
};

async function obey(command) {
  log = [];
  try {
    return await commands[command.name](command);
  } catch (error) {
    return { error: error?.message ?? log.at(-1) ?? `it failed with ${error}` };
  }
}

// Chromium outlives a page that crashes, so the server watches this request instead.
if (inPage) (await fetch(`${server}lifeline`)).text();

// When the server is gone, `fetch` throws, and that ends Node.
for (let reply = null; ; ) {
  const response = await fetch(`${server}next`, { method: "POST", body: JSON.stringify(reply) });
  const command = await response.json();
  reply = command && (await obey(command));
}

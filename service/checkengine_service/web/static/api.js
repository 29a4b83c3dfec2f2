// Calls the service. Paths are relative, so the page also works under a proxy's prefix.

const STORED_KEY = "checkengine-key"; // for this tab only
const UNREACHABLE = "The service cannot be reached.";

export const storedKey = () => sessionStorage.getItem(STORED_KEY) ?? "";
export const storeKey = (key) => sessionStorage.setItem(STORED_KEY, key);

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export async function call(method, path, body, signal) {
  return (await request(method, path, body, signal)).json();
}

/** What `/readyz` says, whether that is 200 or 503. */
export async function readiness(signal) {
  const health = await (await reach("readyz", { signal })).json().catch(() => null);
  if (!health?.status) throw new ApiError(UNREACHABLE); // a proxy answered in its place
  return health;
}

/** Resolves once the service has taken the request, to the chunks of its server-sent events. */
export async function stream(path, body, signal) {
  return chunksOf(await request("POST", path, body, signal));
}

/** It throws unless the stream ends properly. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection closed before the reply ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}

async function request(method, path, body, signal) {
  const key = storedKey();
  if (/[^ -~]/.test(key)) throw new ApiError("An API key holds only ASCII characters.", 401);
  const headers = {
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(body && { "Content-Type": "application/json" }),
  };
  const response = await reach(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  if (response.status === 401) {
    const problem = key ? "The service refused this API key." : "This service needs an API key.";
    throw new ApiError(`${problem} Enter one at the top of the page.`, 401);
  }
  const answer = await response.json().catch(() => null); // a proxy's own errors are not JSON
  const { message = `The service answered ${response.status}.`, code } = answer?.error ?? {};
  throw new ApiError(message, response.status, code);
}

function reach(path, options) {
  return fetch(path, options).catch(() => {
    options.signal?.throwIfAborted();
    throw new ApiError(UNREACHABLE);
  });
}

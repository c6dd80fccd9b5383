// Calls to the relay, which is the server that this page came from.
const ENDPOINT = new URL("../../rpc", import.meta.url);
const PATIENCE_MS = 20_000;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** The relay refused the call. Any other error means that the relay could not be reached. */
export class Refusal extends Error {
  constructor({ message, data }) {
    super(message);
    this.reason = data?.reason;
  }
}

export const explain = (error) =>
  error instanceof Refusal ? error.message : "The relay cannot be reached.";

/** A header holds bytes, which the relay reads as UTF-8. */
const header = (text) => String.fromCharCode(...new TextEncoder().encode(text));

/** Keeps numbers that a double would round as they were written, where the browser can. */
function parse(text) {
  if (!JSON.rawJSON || !/[:,[]\s*-?(\d{16}|[\d.]+[eE]\+?\d{3})/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? JSON.rawJSON(source) : value);
}

/** A key under which the relay does a thing once, however often the request is repeated. */
export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Gives a function that calls the relay with these credentials, until `signal` aborts. */
export function connect(token, session, signal) {
  const headers = { "Content-Type": "application/json", "X-Auth-Token": header(token) };
  if (session) headers["X-Session-Id"] = header(session);
  return async (method, params = {}, { keepalive = false } = {}) => {
    const timeout = AbortSignal.timeout(PATIENCE_MS + (params.wait ?? 0));
    const response = await fetch(ENDPOINT, {
      method: "POST",
      headers,
      keepalive,
      body: JSON.stringify({ jsonrpc: "2.0", id: 1, method, params }),
      signal: signal ? AbortSignal.any([signal, timeout]) : timeout,
    });
    const { result, error } = parse(await response.text());
    if (result) return result;
    throw error && response.status < 500 ? new Refusal(error) : new Error(response.statusText);
  };
}

/** Reads a list page by page, up to `most` items. `keep` returns what to keep of an item, with an `id`. */
export async function readAll(call, method, field, most, keep) {
  const items = [];
  while (items.length < most) {
    const page = (await call(method, { after: items.at(-1)?.id, limit: 1000 }))[field];
    if (!page.length) break;
    items.push(...page.map(keep));
  }
  return items.slice(0, most);
}

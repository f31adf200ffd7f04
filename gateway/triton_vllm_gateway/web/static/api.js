// The gateway's routes. Paths are relative, so that the page works under a proxy's prefix.

import { draw } from "./screen.js";

const SECRET = `triton-vllm ${location.pathname} key`;
const PATIENCE_MS = 6000;

/** `key` is the gateway's description of ours. Once `isRefused`, only a reload goes on. */
export const session = { secret: sessionStorage.getItem(SECRET), key: null, isRefused: false };

let replacing = null; // a request that is giving our own key a new secret

/** It starts the page again, so that nothing of one key is left for another. */
export function useSecret(secret) {
  if (secret) sessionStorage.setItem(SECRET, secret);
  else sessionStorage.removeItem(SECRET);
  location.reload();
}

export function adoptSecretOf(request) {
  const adopt = ({ secret }) => sessionStorage.setItem(SECRET, (session.secret = secret));
  replacing = request.then(adopt, () => {});
}

/** Its message can be shown as it is. */
export class Failure extends Error {
  constructor(message, more) {
    super(message);
    Object.assign(this, more);
  }
}

function failureOf(status, { message, code } = {}) {
  const sentence = message && `${message[0].toUpperCase()}${message.slice(1).replace(/\.$/, "")}.`;
  if (status === 401) return new Failure("The gateway does not accept that key.");
  if (code === "load_failed" || (status < 500 && message))
    return new Failure(sentence, { code, status });
  if (code === "recovering") return new Failure("The model is recovering.", { detail: message });
  const words = [502, 503, 504].includes(status)
    ? `The ${message ? "server behind the " : ""}gateway is out of reach.`
    : `The gateway failed with the status ${status}.`;
  return new Failure(words, { detail: message });
}

/** `body` is a `FormData`, or else is sent as JSON. */
export async function call(path, { method = "GET", body, signal, secret } = {}) {
  const isJson = body && !(body instanceof FormData);
  const headers = isJson ? { "content-type": "application/json" } : {};
  const sent = secret ?? session.secret;
  if (sent) headers.authorization = `Bearer ${sent}`;
  const options = { method, headers, signal, body: isJson ? JSON.stringify(body) : body };
  const reply = await fetch(path, options).catch(lost);
  if (reply.ok) return reply;
  if (reply.status === 401 && !secret) {
    await replacing;
    if (sent !== session.secret) return call(path, { method, body, signal });
    sessionStorage.removeItem(SECRET);
    session.isRefused = true;
    draw();
  }
  throw failureOf(reply.status, (await reply.json().catch(() => null))?.error);
}

function lost({ name }) {
  const how = name === "TimeoutError" ? ": it does not answer" : "";
  throw new Failure(`The gateway is out of reach${how}.`);
}

const json = async (reply) => (await reply).json().catch(lost);

/** For what should take only a moment. */
export const get = (path, more) =>
  json(call(path, { signal: AbortSignal.timeout(PATIENCE_MS), ...more }));
export const post = (path, body) => json(call(path, { method: "POST", body }));
export const remove = (path) => json(call(path, { method: "DELETE" }));

/** The JSON of each server-sent event, until `[DONE]`. */
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure("The connection broke before the answer ended.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const { error, ...event } = JSON.parse(line.slice("data: ".length));
      if (error)
        throw new Failure("The answer broke off.", { detail: error.message, code: error.code });
      yield event;
    }
  }
}

/** A plain link could not send the key. */
export async function download(path, name) {
  const href = URL.createObjectURL(await (await call(path)).blob().catch(lost));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

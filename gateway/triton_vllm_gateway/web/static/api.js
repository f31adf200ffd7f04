// The gateway's routes. Paths are relative, so that the page works under a proxy's prefix.

import { element } from "./dom.js";

const KEY = "triton-vllm key";

export const apiKey = {
  get: () => sessionStorage.getItem(KEY),
  set: (key) => sessionStorage.setItem(KEY, key),
  forget: () => sessionStorage.removeItem(KEY),
};

export class KeyNeeded extends Error {}

/** Throws an error whose message can be shown as it is. */
export async function call(path, { method = "GET", body, signal } = {}) {
  const headers = body ? { "content-type": "application/json" } : {};
  if (apiKey.get()) headers.authorization = `Bearer ${apiKey.get()}`;
  let reply;
  try {
    reply = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  } catch (error) {
    throw signal?.aborted ? error : new Error("The gateway cannot be reached.");
  }
  if (reply.ok) return reply;
  if (reply.status === 401) throw new KeyNeeded("The gateway does not accept that key.");
  const reason = (await reply.json().catch(() => null))?.error?.message;
  throw new Error(`The gateway answered ${reply.status}: ${reason ?? "it gave no reason"}`);
}

export const get = async (path) => (await call(path)).json();

/** The JSON of each server-sent event, until `[DONE]`. */
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the answer ended.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(`The answer broke off: ${event.error.message}`);
      yield event;
    }
  }
}

/** A plain link could not send the key. */
export async function download(path, filename) {
  const href = URL.createObjectURL(await (await call(path)).blob());
  element("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

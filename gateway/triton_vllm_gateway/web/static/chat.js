// A streaming chat.

import { KeyNeeded, apiKey, call, events, get } from "./api.js";
import { byId, count, element, note, redraw } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ROUTE = "v1/chat/completions";

let history = [];
let answering = null; // the AbortController of the answer that is on its way

export async function refresh() {
  const [{ data }, { models }] = await Promise.all([get("v1/models"), get("stats")]);
  const generates = (card) => models[card.parent ?? card.id]?.task === "generate";
  const names = data.filter(generates).map((card) => card.id);
  const select = byId("model");
  const chosen = [select.value, "vllm_model"].find((name) => names.includes(name));
  redraw(select, names, () => names.map((name) => new Option(name, name, false, name === chosen)));
  if (!names.length) throw new Error("No model here generates text.");
}

function requestBody(messages) {
  const system = byId("system").value.trim();
  const stop = byId("stop-texts").value.split("\n").filter(Boolean);
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    model: byId("model").value || undefined,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stop: stop.length ? stop : undefined,
  };
}

/** Follows the end of the conversation, unless the reader has scrolled away from it. */
function changeTurns(change) {
  const turns = byId("turns");
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

class Answer {
  text = "";
  #reasoning = "";
  #figures = "Waiting for the model…";
  #began = performance.now();
  #first = null; // when the first tokens came, and how many
  #frame = 0;

  constructor(model) {
    this.model = model;
    this.view = element("article", { className: "turn answer" }, note(this.#figures));
  }

  add({ choices, usage }) {
    this.text += choices[0]?.delta.content ?? "";
    this.#reasoning += choices[0]?.delta.reasoning ?? "";
    if (usage?.completion_tokens) this.#measure(usage.completion_tokens);
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  #measure(tokens) {
    const now = performance.now();
    this.#first ??= { at: now, tokens };
    const parts = [this.model, `${count(tokens)} tokens`];
    const rate = (1000 * (tokens - this.#first.tokens)) / (now - this.#first.at);
    if (rate > 0 && rate < Infinity) parts.push(`${rate.toFixed(1)} tokens/s`);
    parts.push(`first after ${((this.#first.at - this.#began) / 1000).toFixed(2)} s`);
    this.#figures = parts.join(" · ");
  }

  draw(...ending) {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const reasoning = this.#reasoning ? [element("blockquote", {}, this.#reasoning)] : [];
    const text = element("div", { className: "text" }, renderMarkdown(this.text));
    const figures = this.#first || !ending.length ? [note(this.#figures)] : [];
    changeTurns(() => this.view.replaceChildren(...reasoning, text, ...figures, ...ending));
  }
}

function setAnswering(controller) {
  answering = controller;
  byId("send").textContent = controller ? "Stop" : "Send";
  byId("turns").setAttribute("aria-busy", Boolean(controller));
}

async function send() {
  const content = byId("message").value;
  if (!content.trim()) return;
  if (!byId("settings").checkValidity()) byId("more").open = true;
  if (!byId("settings").reportValidity()) return;
  const turns = history; // "New chat" starts another list
  const question = { role: "user", content };
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = { ...requestBody([...turns, question]), stream: true, stream_options };
  const answer = new Answer(body.model);
  byId("turns").append(element("article", { className: "turn question" }, content), answer.view);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  byId("message").value = "";
  setAnswering(new AbortController());
  const { signal } = answering;
  try {
    const reply = await call(ROUTE, { method: "POST", body, signal });
    for await (const event of events(reply)) answer.add(event);
    answer.draw();
  } catch (error) {
    const problem = element("p", { className: "problem", role: "alert" }, error.message);
    answer.draw(signal.aborted ? note("Stopped.") : problem);
    if (!answer.text && !signal.aborted) byId("message").value ||= content; // to try again
    if (error instanceof KeyNeeded) throw error;
  } finally {
    if (answer.text) turns.push(question, { role: "assistant", content: answer.text });
    setAnswering(null);
  }
}

/** The request for what is typed, or else for the last answer. The key is left to the shell. */
function curlCommand() {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const typed = byId("message").value;
  const next = { role: "user", content: typed || "Hello" };
  const messages = typed || !history.length ? [...history, next] : history.slice(0, -1);
  return [
    `curl ${quoted(new URL(ROUTE, location).href)}`,
    "-H 'Content-Type: application/json'",
    ...(apiKey.get() ? ['-H "Authorization: Bearer $OPENAI_API_KEY"'] : []),
    `-d ${quoted(JSON.stringify(requestBody(messages)))}`,
  ].join(" \\\n  ");
}

async function copyCurl() {
  const box = Object.assign(byId("curl"), { value: curlCommand(), hidden: true });
  try {
    await navigator.clipboard.writeText(box.value);
    byId("copied").textContent = "Copied.";
  } catch {
    // Browsers lend the clipboard only to pages on HTTPS or localhost.
    byId("copied").textContent = "Copy this:";
    box.hidden = false;
    box.focus();
    box.select();
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (answering) answering.abort();
  else send();
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key === "Escape") answering?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) send();
});
byId("new-chat").addEventListener("click", () => {
  answering?.abort();
  history = [];
  byId("turns").replaceChildren();
  byId("copied").textContent = "";
  byId("message").focus();
});
byId("copy-curl").addEventListener("click", copyCurl);
byId("settings").addEventListener("submit", (event) => event.preventDefault());
byId("more").open = matchMedia("(min-width: 48rem)").matches;

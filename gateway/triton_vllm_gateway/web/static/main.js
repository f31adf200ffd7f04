// Asks for a key, chooses the view, and keeps it fresh.

import * as admin from "./admin.js";
import { Failure, get, session, useSecret } from "./api.js";
import * as batches from "./batches.js";
import * as chat from "./chat.js";
import * as chats from "./chats.js";
import { h } from "./dom.js";
import * as models from "./models.js";
import { button, fault, field, form, note, problem } from "./parts.js";
import { draw, show } from "./screen.js";
import * as usage from "./usage.js";

const REFRESH_MS = 2000;

let timer;
let trouble = null; // why the last refresh failed

function views() {
  const all = { Chat: chat, Models: models, Batches: batches, Usage: usage };
  return Object.entries(session.key?.manages ? { ...all, Admin: admin } : all);
}

const hashOf = (title) => `#${title.toLowerCase()}`;
const chosen = () => views().find(([title]) => hashOf(title) === location.hash) ?? views()[0];

async function refresh() {
  clearTimeout(timer);
  if (!document.hidden && !session.isRefused) {
    try {
      if (!session.key) {
        session.key = await get("page/key");
        chats.load();
        draw();
      }
      await chosen()[1].refresh();
      trouble = null;
    } catch (error) {
      trouble = error;
    }
    draw();
  }
  if (session.isRefused) return chats.running.forEach((stopper) => stopper.abort());
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
}

async function enterKey({ secret }) {
  const given = secret.value.trim();
  if (!/^[ -~]+$/.test(given))
    throw new Failure("A key has only ASCII characters. Check what you pasted.");
  await get("page/key", { secret: given });
  useSecret(given);
}

function keyForm() {
  // After a key has failed, somebody may still be typing a message, so the focus stays away.
  const props = { name: "secret", type: "password", autocomplete: "off", required: true };
  return h(
    "div",
    { className: "card narrow" },
    h("h2", {}, "This gateway needs an API key"),
    session.secret &&
      fault("Your key no longer works. It was revoked or replaced, or has expired."),
    note("Its operator can make one for you. The key stays in this tab until you close it."),
    form("key", "Continue", enterKey, field("API key", { ...props, autofocus: !session.key })),
  );
}

function page() {
  const isOpen = session.key && !session.isRefused;
  const [title, { view }] = chosen();
  const link = ([name]) =>
    h("a", { href: hashOf(name), ariaCurrent: name === title ? "page" : "false" }, name);
  const logo = h("img", { src: "page/icon.svg", alt: "", width: 26, height: 26 });
  const content =
    isOpen && h("section", { ariaLabel: title, className: title.toLowerCase() }, view());
  return [
    h(
      "header",
      {},
      h("h1", {}, logo, "triton-vllm"),
      isOpen && h("nav", { ariaLabel: "Views" }, views().map(link)),
      isOpen && session.secret && button("Forget key", () => useSecret(null)),
    ),
    h("main", { key: isOpen && title }, session.isRefused ? keyForm() : content),
    trouble && !session.isRefused && problem(trouble, { id: "trouble" }),
  ];
}

addEventListener("hashchange", () => {
  draw();
  refresh();
});
document.addEventListener("visibilitychange", refresh);
show(page);
refresh();

// The chat's view: its settings, its turns, and the box to type in.

import { ask, curlCommand } from "./answers.js";
import * as chats from "./chats.js";
import { h } from "./dom.js";
import { markdown } from "./markdown.js";
import { modelNamed, server } from "./models.js";
import { bound, button, choice, fault, field, note, plural, problem, row } from "./parts.js";
import { draw, scrollToEnd } from "./screen.js";

export { refresh } from "./models.js";

const { kept, running } = chats;
const IS_WIDE = matchMedia("(min-width: 48rem)").matches;
const TITLE_LENGTH = 40;
const STATES = {
  sleeping: "The model is waking…",
  waking: "The model is waking…",
  recovering: "The model is recovering…",
  unreachable: "The model is out of reach…",
};
const ENDINGS = {
  context: "The context is full, so the answer ends here. The next leaves out the oldest turns.",
  limit: "The answer ends here, at its limit of tokens.",
  stopped: "Stopped.",
};

let copied = {}; // the answer whose command was asked for, and that command if it must be shown

function offered() {
  const models = Object.values(server.models).filter((model) => model.task === "generate");
  return models.flatMap((model) => model.names);
}

function chosenModels() {
  const { model, rival } = kept.settings;
  const first = model || (offered().find((name) => name === "vllm_model") ?? offered()[0] ?? "");
  return rival ? [first, rival] : [first];
}

function canAsk() {
  const settings = document.getElementById("settings");
  if (running.has(kept.current)) return false;
  if (!settings.checkValidity()) settings.querySelector("details").open = true;
  return settings.reportValidity();
}

function send(event) {
  event.preventDefault();
  const chat = kept.current;
  if (!chat.draft.trim() || !canAsk()) return;
  chat.turns.push({ question: chat.draft, answers: [] });
  chat.draft = "";
  ask(chat, chosenModels());
  draw();
  scrollToEnd();
}

function retry(chat, column) {
  const { answers } = chat.turns.at(-1);
  const again = (answer, at) => (at === column ? (chosenModels()[at] ?? answer.model) : undefined);
  if (canAsk()) ask(chat, answers.map(again));
}

function edit(chat) {
  chat.draft = [chat.turns.pop().question, chat.draft].filter(Boolean).join("\n\n");
  chats.save(chat);
  document.getElementById("message").focus();
}

async function copyCurl(answer, command) {
  try {
    await navigator.clipboard.writeText(command);
    copied = { answer };
  } catch {
    copied = { answer, command }; // browsers lend the clipboard only on HTTPS and localhost
  }
  draw();
}

const stop = () => running.get(kept.current)?.abort();

addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && stop());

export function view() {
  const chat = kept.current;
  const isRunning = running.has(chat);
  const asked = chat.turns.findLast((turn) => turn.answers.some((each) => !each.problem));
  const log = { key: chat.id, role: "log", ariaLabel: "Conversation", ariaBusy: `${isRunning}` };
  const message = {
    ...bound(chat, "draft", () => chats.save(chat)),
    id: "message",
    ariaLabel: "Message",
    placeholder: "Ask something",
    rows: 2,
    onkeydown: (event) =>
      event.key === "Enter" && !event.shiftKey && !event.isComposing && send(event),
  };
  return [
    settings(chat),
    h(
      "div",
      { className: "card conversation" },
      h(
        "div",
        { ...log, tabIndex: 0 },
        chat.turns.map((_, place) => turnView(chat, place, asked)),
      ),
      chats.hasUnsaved() &&
        fault("The browser's storage is full, so not all is saved. Delete a chat."),
      h(
        "form",
        { className: "composer", onsubmit: send },
        h("textarea", message),
        h("button", { className: "primary", ariaDisabled: `${isRunning}` }, "Send"),
        button("Stop", stop, { ariaDisabled: `${!isRunning}` }),
      ),
    ),
  ];
}

function settings(chat) {
  const setting = (name, props) => ({
    ...props,
    ...bound(kept.settings, name, chats.saveSettings),
  });
  const names = [...new Set([...offered(), ...chosenModels()])].filter(Boolean);
  const models = names.map((name) => [name, name]);
  const title = ({ turns, draft }) =>
    (turns[0]?.question ?? draft).slice(0, TITLE_LENGTH) || "New chat";
  const listed = chats.newestFirst().map((each) => [each.id, title(each)]);
  const ifSure = (question, work) => () => confirm(question) && work();
  return h(
    "form",
    { id: "settings", className: "card", onsubmit: (event) => event.preventDefault() },
    h(
      "div",
      { className: "beside" },
      choice("Model or adapter", { ...setting("model"), value: chosenModels()[0] }, models),
      button("New chat", () => chats.open()),
    ),
    server.isKnown && !offered().length && fault("No model here generates text."),
    h(
      "details",
      { open: IS_WIDE },
      h("summary", {}, "Chats and settings"),
      choice("Chat", { value: chat.id, oninput: ({ target }) => chats.open(target.value) }, listed),
      choice("Compare with", setting("rival"), [["", "Nothing"], ...models]),
      field("System prompt", setting("system", { rows: 3 }), "textarea"),
      h(
        "div",
        { className: "pair" },
        field(
          "Temperature",
          setting("temperature", { type: "number", min: 0, max: 2, step: "any" }),
        ),
        field(
          "Max tokens",
          setting("maxTokens", { type: "number", min: 1, placeholder: "No limit" }),
        ),
      ),
      field("Stop texts, one a line", setting("stop", { rows: 1 }), "textarea"),
      row(
        button(
          "Delete chat",
          ifSure("Delete this chat?", () => chats.remove(chat)),
        ),
        button("Delete all", ifSure("Delete all your chats and settings here?", chats.removeAll)),
      ),
    ),
  );
}

function turnView(chat, place, asked) {
  const { question, answers } = chat.turns[place];
  const without = asked?.answers.filter((answer) => answer.leftOut > place) ?? [];
  const whose = without.length < asked?.answers.length ? ` of ${without[0]?.model}` : "";
  return h(
    "div",
    { key: place, className: without.length ? "turn left-out" : "turn" },
    without.length > 0 && note(`Left out, to fit the context${whose}.`),
    h("article", { className: "question" }, question),
    h(
      "div",
      { className: "answers" },
      answers.map((_, column) => answerView(chat, place, column)),
    ),
  );
}

function answerView(chat, place, column) {
  const answer = chat.turns[place].answers[column];
  const isLast = place === chat.turns.length - 1;
  const isOpen = isLast && running.has(chat) && !answer.ending;
  const quiet = { className: "quiet" };
  const remark = isOpen ? progressOf(answer) : endingOf(answer);
  const command = { value: copied.command, ariaLabel: "The curl command", rows: 5, readOnly: true };
  return h(
    "article",
    { key: column, className: "answer" },
    answer.reasoning && h("blockquote", {}, answer.reasoning),
    h("div", { className: "text" }, markdown(answer, !isOpen)),
    remark && h("p", { className: "remark" }, remark),
    answer.problem && problem(answer.problem),
    note(figuresOf(answer)),
    !isOpen &&
      row(
        button("Copy as curl", () => copyCurl(answer, curlCommand(chat, place, column)), quiet),
        isLast && !running.has(chat) && button("Retry", () => retry(chat, column), quiet),
        isLast && !running.has(chat) && button("Edit", () => edit(chat), quiet),
        copied.answer === answer &&
          h("span", { role: "status" }, copied.command ? "Copy this:" : "Copied."),
      ),
    copied.answer === answer && copied.command && h("textarea", command),
  );
}

function progressOf({ model, text, reasoning }) {
  const waiting = !text && !reasoning && "Waiting for the model…";
  return server.trouble?.message ?? STATES[modelNamed(model)?.state] ?? waiting;
}

function endingOf({ ending, text }) {
  if (!ending) return "The connection broke before the answer ended.";
  return ending === "whole" && !text.trim() ? "The answer is empty." : ENDINGS[ending];
}

function figuresOf({ model, usage }) {
  if (!usage) return model;
  const rate = usage.rate > 0 && usage.rate < Infinity && `${usage.rate.toFixed(1)} tokens/s`;
  const wait = `first after ${usage.wait.toFixed(2)}\u00a0s`;
  return [model, plural(usage.tokens, "token"), rate, wait].filter(Boolean).join(" · ");
}

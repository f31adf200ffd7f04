// What the views are made of.

import { h } from "./dom.js";
import { attempt, attempts } from "./screen.js";

const TONES = {
  good: ["serving", "in_progress", "completed", "active"],
  mixed: ["waking", "recovering", "partly_failed"],
  bad: ["failed", "expired", "unreachable"],
};

export const count = new Intl.NumberFormat("en").format;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const moment = (seconds) => new Date(1000 * seconds).toLocaleString();
export const utcDay = (milliseconds) => new Date(milliseconds).toISOString().slice(0, 10);
export const commaList = (text) =>
  text
    .split(",")
    .map((each) => each.trim())
    .filter(Boolean);

export const note = (text) => h("p", { className: "muted" }, text);
export const fault = (text) => h("p", { className: "problem" }, text);
export const row = (...children) => h("div", { className: "row" }, children);
export const cards = (...children) => h("div", { className: "cards" }, children);

export function badge(state) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(state));
  return h("span", { className: `badge ${tone ?? ""}` }, state.replace("_", " "));
}

export const card = (key, title, state, ...children) =>
  h("article", { key, className: "card" }, h("h3", {}, title, state && badge(state)), children);

export function facts(pairs) {
  const fact = ([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value));
  return h(
    "dl",
    {},
    Object.entries(pairs)
      .filter(([, value]) => value)
      .map(fact),
  );
}

export const folded = (title, ...children) =>
  h("details", { key: title }, h("summary", {}, title), children);

export const field = (label, props, tag = "input") =>
  h("label", { key: label }, label, h(tag, props));

/** `options` has pairs of a value and its text. */
export function choice(label, props, options) {
  const option = ([value, text]) => h("option", { key: value, value }, text);
  const select = h("select", { ...props, ariaLabel: label }, options.map(option));
  return h("label", { key: label }, label, select);
}

/** Binds a control to a property of the state. */
export const bound = (state, name, changed) => ({
  value: state[name],
  oninput({ target }) {
    state[name] = target.value;
    changed?.();
  },
});

export const button = (label, onclick, props) =>
  h("button", { key: label, type: "button", onclick, ...props }, label);

/** A button whose failure shows at `problemAt(place)`. With a `question`, it asks first. */
export function action(place, label, work, question) {
  const start = () => (!question || confirm(question)) && attempt(place, work);
  return button(label, start, { ariaDisabled: `${isBusy(place)}` });
}

/** `work` is given the form's controls, which are reset once it has succeeded. */
export function form(place, label, work, ...fields) {
  function onsubmit(event) {
    event.preventDefault();
    attempt(place, () => work(event.target.elements).then(() => event.target.reset()));
  }
  const submit = h("button", { className: "primary", ariaDisabled: `${isBusy(place)}` }, label);
  const state = isBusy(place) && note("Working…");
  return h("form", { key: place, onsubmit }, fields, row(submit, state), problemAt(place));
}

const isBusy = (place) => Boolean(attempts.get(place)?.isBusy);

export function problemAt(place) {
  const { error } = attempts.get(place) ?? {};
  return error && problem(error, { id: `problem of ${place}` });
}

export const problem = ({ message, detail }, props) =>
  h(
    "div",
    { key: "problem", className: "problem", role: "alert", ...props },
    message,
    detail && folded("Details", detail),
  );

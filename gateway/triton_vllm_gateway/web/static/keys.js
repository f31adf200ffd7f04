// Named keys, with their limits and budgets.

import { adoptSecretOf, get, post, remove, session } from "./api.js";
import { h } from "./dom.js";
import * as parts from "./parts.js";

const { action, card, commaList, count, facts, field, folded, form, note, problemAt, row } = parts;
const NUMBERS = {
  requests_per_minute: "Requests a minute",
  tokens_per_minute: "Tokens a minute",
  tokens_per_month: "Tokens a month",
  weight: "Weight",
};

let keys = [];
const secrets = new Map(); // by name: those that were made here, which the gateway tells only once

export async function refresh() {
  keys = (await get("admin/keys")).data;
}

const pathOf = (name) => `admin/keys/${encodeURIComponent(name)}`;
const lastDay = (key) => (key.expires_at ? parts.utcDay(1000 * key.expires_at - 1) : "");

async function change(request) {
  const key = await request;
  if (key.secret) secrets.set(key.name, key.secret);
  await refresh();
}

/** Only what was edited, so that it undoes nobody else's change. An empty field lifts a limit. */
function edited(controls) {
  const readers = { name: String, models: commaList, expires: String };
  const inputs = [...controls].filter((each) => each.name);
  return Object.fromEntries(
    inputs.flatMap(({ name, type, value, defaultValue, checked, defaultChecked }) => {
      if (type === "checkbox") return checked === defaultChecked ? [] : [[name, checked]];
      if (value === defaultValue) return [];
      return [[name, value ? (readers[name] ?? Number)(value) : null]];
    }),
  );
}

function settings(key) {
  const number = ([name, label]) =>
    field(label, { name, type: "number", min: 1, defaultValue: `${key[name] ?? ""}` });
  const models = { name: "models", placeholder: "All", defaultValue: key.models?.join(", ") };
  return [
    field("Models, with commas", models),
    h("div", { className: "pair" }, Object.entries(NUMBERS).map(number)),
    field("Last day (UTC)", { name: "expires", type: "date", defaultValue: lastDay(key) }),
    field("Admin", { name: "admin", type: "checkbox", defaultChecked: key.admin }),
  ];
}

function rotate(name) {
  const request = post(`${pathOf(name)}/rotate`);
  if (name === session.key.name) adoptSecretOf(request);
  return change(request);
}

function keyCard(key) {
  const { name, state, tokens_per_month: budget } = key;
  const place = `key ${name}`;
  const limit = (value) => (value ? count(value) : "No limit");
  const save = (controls) => change(post(pathOf(name), edited(controls)));
  if (state === "revoked") return card(name, name, state);
  return card(
    name,
    name,
    state,
    note(`${key.admin ? "An admin key, for" : "For"} ${key.models.join(", ") || "all models"}`),
    secrets.has(name) &&
      h("p", { className: "secret" }, "Copy its secret now: ", h("code", {}, secrets.get(name))),
    facts({
      "Requests a minute": limit(key.requests_per_minute),
      "Tokens a minute": limit(key.tokens_per_minute),
      "Tokens this month": budget ? `${count(key.month_tokens)} of ${count(budget)}` : "No limit",
      "Last day (UTC)": lastDay(key) || "None",
    }),
    folded("Change", form(`settings of ${name}`, "Save", save, settings(key))),
    row(
      action(place, "New secret", () => rotate(name), `End the secret that ${name} has now?`),
      action(place, "Revoke", () => change(remove(pathOf(name))), `Revoke ${name} for good?`),
    ),
    problemAt(place),
  );
}

export function view() {
  const add = (controls) => change(post("admin/keys", edited(controls)));
  const fields = [field("Name", { name: "name", required: true }), settings({})];
  const adder = h(
    "div",
    { className: "card" },
    folded("A new key", form("new key", "Add key", add, fields)),
  );
  return parts.cards(keys.map(keyCard), adder);
}

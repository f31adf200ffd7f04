// Names that stand for models and adapters.

import { Failure, get, post, remove } from "./api.js";
import { h } from "./dom.js";
import * as parts from "./parts.js";

const { action, card, commaList, facts, fault, field, folded, form, note, problemAt, row } = parts;

let aliases = [];

export async function refresh() {
  aliases = (await get("admin/aliases")).data;
}

const pathOf = (name) => `admin/aliases/${encodeURIComponent(name)}`;

function weighted(text) {
  const [, name, weight = "1"] = text.match(/^(.*?)(?:\s*=\s*([^=]*))?$/);
  if (!/^\d+$/.test(weight)) throw new Failure(`The weight of ${name} must be a whole number.`);
  return [name, Number(weight)];
}

async function set(name, controls) {
  const targets = Object.fromEntries(commaList(controls.targets.value).map(weighted));
  await post(pathOf(name), { targets, fallbacks: commaList(controls.fallbacks.value) });
  await refresh();
}

function settings({ targets = {}, fallbacks = [] }) {
  const written = Object.entries(targets).map((pair) => pair.join("="));
  const props = { name: "targets", required: true, placeholder: "base=9, tuned=1" };
  return [
    field("Targets and their weights", { ...props, defaultValue: written.join(", ") }),
    field("Fallbacks, with commas", { name: "fallbacks", defaultValue: fallbacks.join(", ") }),
  ];
}

function aliasCard(alias) {
  const { name, targets, fallbacks, missing } = alias;
  const place = `alias ${name}`;
  const total = Object.values(targets).reduce((sum, weight) => sum + weight);
  const share = ([target, weight]) => [
    target,
    `${Number(((100 * weight) / total).toPrecision(3))}%`,
  ];
  return card(
    name,
    name,
    null,
    facts(Object.fromEntries(Object.entries(targets).map(share))),
    fallbacks.length && note(`Falls back on ${fallbacks.join(", ")}`),
    missing.length && fault(`Not served now: ${missing.join(", ")}`),
    folded(
      "Change",
      form(`targets of ${name}`, "Save", (given) => set(name, given), settings(alias)),
    ),
    row(action(place, "Remove", () => remove(pathOf(name)).then(refresh), `Remove ${name}?`)),
    problemAt(place),
  );
}

export function view() {
  const add = (controls) => set(controls.alias.value.trim(), controls);
  const fields = [field("Name", { name: "alias", required: true }), settings({})];
  const adder = folded("A new alias", form("new alias", "Add alias", add, fields));
  return parts.cards(aliases.map(aliasCard), h("div", { className: "card" }, adder));
}

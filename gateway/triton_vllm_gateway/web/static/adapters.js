// Uploaded adapters, and the replicas that have them.

import { get, post, remove } from "./api.js";
import { h } from "./dom.js";
import { server } from "./models.js";
import * as parts from "./parts.js";

const { action, card, choice, facts, fault, field, folded, form, note, problemAt, row } = parts;

let adapters = [];

export async function refresh() {
  adapters = (await get("admin/adapters")).data;
}

const pathOf = (name, model, step = "") =>
  `admin/adapters/${encodeURIComponent(name)}${step}?${new URLSearchParams({ model })}`;

async function upload({ adapter, model, files }) {
  const body = new FormData();
  for (const file of files.files) body.append("file", file);
  await post(pathOf(adapter.value.trim(), model.value), body);
  await refresh();
}

function adapterCard({ name, model, version, kept_versions, bytes, added_by, added_at, replicas }) {
  const place = `adapter ${model}:${name}`;
  const behind = Object.entries(replicas).filter(([, state]) => state !== "serving");
  const serving = Object.keys(replicas).length - behind.length;
  const state = serving
    ? "serving"
    : behind.some(([, each]) => each === "loading")
      ? "loading"
      : "failed";
  const rollBack = () => post(pathOf(name, model, "/rollback")).then(refresh);
  return card(
    place,
    name,
    state,
    note(`On ${model} · by ${added_by} · ${parts.moment(added_at)}`),
    facts({
      Version: `${version}`,
      Size: `${(bytes / 2 ** 20).toFixed(1)} MiB`,
      Replicas: `${serving} of ${Object.keys(replicas).length}`,
    }),
    behind.map(([address, why]) => (why === "loading" ? note : fault)(`${address}: ${why}`)),
    row(
      kept_versions.length > 1 &&
        action(place, "Roll back", rollBack, `Drop version ${version} of ${name}?`),
      action(
        place,
        "Remove",
        () => remove(pathOf(name, model)).then(refresh),
        `Remove every version of ${name}?`,
      ),
    ),
    problemAt(place),
  );
}

export function view() {
  const models = Object.values(server.models).filter(
    (each) => each.task && !each.pipeline_inputs.length,
  );
  models.sort((a, b) => (b.task === "generate") - (a.task === "generate"));
  const fields = [
    field("Name", { name: "adapter", required: true }),
    choice(
      "Model",
      { name: "model" },
      models.map(({ name }) => [name, name]),
    ),
    field("Files", { name: "files", type: "file", multiple: true, required: true }),
    note("adapter_config.json, adapter_model.safetensors, and its chat template if it has one."),
  ];
  const adder = folded("A new adapter or version", form("new adapter", "Upload", upload, fields));
  return parts.cards(adapters.map(adapterCard), h("div", { className: "card" }, adder));
}

// Each model's state, memory and load.

import { get } from "./api.js";
import { h } from "./dom.js";
import { card, cards, count, facts, fault, folded, note } from "./parts.js";

/** With `trouble`, the models are as they were last seen. */
export const server = { models: {}, isKnown: false, trouble: null };

export const modelNamed = (name) =>
  Object.values(server.models).find((model) => model.names.includes(name));

export async function refresh() {
  try {
    Object.assign(server, await get("stats"), { isKnown: true, trouble: null });
  } catch (error) {
    throw (server.trouble = error);
  }
}

export const view = () => cards(Object.values(server.models).map(modelCard));

function modelCard(model) {
  const { name, state, detail } = model;
  const about = note([model.source, model.task].filter(Boolean).join(" · "));
  if (server.trouble) return card(name, name, "unknown", about);
  if (state === "unreachable") {
    return card(
      name,
      name,
      state,
      about,
      fault(["Its server does not answer.", folded("Details", detail)]),
    );
  }
  if (!model.task) return card(name, name, state, fault(`It did not load: ${detail}`));
  const replicas = Object.values(model.replicas);
  const reached = replicas.filter((each) => each !== "unreachable");
  const adapterFault = ([adapter, cause]) => {
    const how = model.broken_adapters.includes(adapter) ? "is broken" : "serves its old weights";
    return fault(`The adapter ${adapter} ${how}: ${cause}`);
  };
  return card(
    name,
    name,
    state,
    about,
    detail && fault(detail),
    facts({
      Memory: model.memory_bytes ? `${(model.memory_bytes / 2 ** 30).toFixed(2)} GiB` : "–",
      Running: count(model.running),
      Waiting: count(model.waiting),
      Context: count(model.context_length),
      "Tokens made": count(model.generated_tokens),
      Replicas: `${reached.length} of ${replicas.length}`,
    }),
    note(`KV cache: ${Math.round(100 * model.kv_cache_usage)}% in use`),
    h("meter", { value: model.kv_cache_usage, ariaLabel: "KV cache in use" }),
    model.adapters.length && note(`Adapters: ${model.adapters.join(", ")}`),
    Object.entries(model.adapter_faults).map(adapterFault),
  );
}

// Each model's state, memory and load.

import { get } from "./api.js";
import { badge, byId, count, element, facts, note, redraw } from "./dom.js";

export async function refresh() {
  const models = Object.values((await get("stats")).models);
  redraw(byId("model-cards"), models, () => models.map(card));
}

function card(model) {
  const replicas = Object.values(model.replicas);
  const reached = replicas.filter((state) => state !== "unreachable");
  const cache = element("meter", { value: model.kv_cache_usage, ariaLabel: "KV cache in use" });
  return element(
    "article",
    { className: "card" },
    element("h2", {}, model.name, badge(model.state)),
    note([model.source, model.task].filter(Boolean).join(" · ")),
    model.detail && element("p", { className: "problem" }, model.detail),
    facts({
      Memory: model.memory_bytes ? `${(model.memory_bytes / 2 ** 30).toFixed(2)} GiB` : "–",
      Running: count(model.running),
      Waiting: count(model.waiting),
      Context: count(model.context_length),
      "Tokens made": count(model.generated_tokens),
      Replicas: `${reached.length} of ${replicas.length}`,
    }),
    note(`KV cache: ${Math.round(100 * model.kv_cache_usage)}% in use`),
    cache,
    model.adapters.length && note(`Adapters: ${model.adapters.join(", ")}`),
    model.broken_adapters.length && note(`Broken adapters: ${model.broken_adapters.join(", ")}`),
    ...Object.entries(model.adapter_faults).map(([name, cause]) =>
      element("p", { className: "problem" }, `${name}: ${cause}`),
    ),
  );
}

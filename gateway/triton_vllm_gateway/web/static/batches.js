// The key's newest batches, with their progress and their files.

import { call, download, get } from "./api.js";
import { badge, byId, count, element, facts, note, redraw } from "./dom.js";

const SHOWN = 100;
const SHOWN_ERRORS = 3;

export async function refresh() {
  const { data, has_more } = await get(`v1/batches?limit=${SHOWN}`);
  redraw(byId("batch-cards"), data, () => [
    ...data.map(card),
    ...(data.length ? [] : [note("No batches yet. Make one with client.batches.create.")]),
    ...(has_more ? [note(`These are the newest ${SHOWN}.`)] : []),
  ]);
}

function card(batch) {
  const { total, completed, failed } = batch.request_counts;
  const button = (name, onclick) => element("button", { id: `${batch.id}-${name}`, onclick }, name);
  const file = (name, id) =>
    id && button(name, () => download(`v1/files/${id}/content`, `${batch.id}_${name}.jsonl`));
  const cancel = () => call(`v1/batches/${batch.id}/cancel`, { method: "POST" }).then(refresh);
  const problem = (error) => element("p", { className: "problem" }, error.message);
  return element(
    "article",
    { className: "card" },
    element("h2", {}, batch.metadata?.description || batch.endpoint, badge(batch.status)),
    note(`${batch.id} · ${new Date(1000 * batch.created_at).toLocaleString()}`),
    element("progress", { value: completed + failed, max: total || 1, ariaLabel: "Progress" }),
    facts({
      Answered: `${count(completed)} of ${count(total)}`,
      Failed: count(failed),
      Tokens: count(batch.usage.total_tokens),
    }),
    batch.errors?.data.slice(0, SHOWN_ERRORS).map(problem),
    element(
      "div",
      { className: "actions" },
      ["validating", "in_progress"].includes(batch.status) && button("Cancel", cancel),
      file("Output", batch.output_file_id),
      file("Errors", batch.error_file_id),
    ),
  );
}

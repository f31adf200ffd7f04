// The key's batches, with their progress and their files, and a form that starts one.

import { download, get, post } from "./api.js";
import { h } from "./dom.js";
import {
  action,
  card,
  cards,
  count,
  facts,
  field,
  form,
  moment,
  note,
  problemAt,
  row,
} from "./parts.js";

const PAGE = 24;
const LONGEST_PAGE = 100;
const MOST_ERRORS = 100; // that the gateway lists
const FIRST_BYTES = 32 << 20; // the longest line, by default

let batches = null;
let oldest = null; // the id down to which they are shown
let hasOlder = false;

export async function refresh() {
  const [found, end] = [[], oldest];
  let page = { has_more: true, last_id: "" };
  while (page.has_more && (!found.length || (end && page.last_id > end))) {
    page = await get(`v1/batches?limit=${end ? LONGEST_PAGE : PAGE}&after=${page.last_id}`);
    found.push(...page.data);
  }
  if (end !== oldest) return;
  batches = found.filter((batch) => !end || batch.id >= end);
  hasOlder = page.has_more || batches.length < found.length;
  oldest ??= page.last_id;
}

async function showOlder() {
  const { last_id } = await get(`v1/batches?limit=${PAGE}&after=${oldest}`);
  oldest = last_id ?? oldest;
  await refresh();
}

/** The gateway tells what is wrong with the lines, so any route will do for a broken file. */
async function routeOf(file) {
  for (const line of (await file.slice(0, FIRST_BYTES).text()).split("\n", MOST_ERRORS)) {
    try {
      const { url } = JSON.parse(line);
      if (url) return url;
    } catch {}
  }
  return "/v1/chat/completions";
}

async function start(controls) {
  const [file] = controls.file.files;
  const upload = new FormData();
  upload.append("purpose", "batch");
  upload.append("file", file);
  const endpoint = await routeOf(file);
  const { id } = await post("v1/files", upload);
  await post("v1/batches", { input_file_id: id, endpoint, metadata: { description: file.name } });
  await refresh();
}

export function view() {
  const chooser = field("A file of requests, in OpenAI's batch format", {
    name: "file",
    type: "file",
    required: true,
  });
  return [
    h("div", { className: "card" }, form("new batch", "Start batch", start, chooser)),
    batches?.length === 0 && note("No batches yet."),
    cards(batches?.map(batchCard)),
    row(hasOlder && action("older", "Show older", showOlder)),
    problemAt("older"),
  ];
}

function stateOf({ status, waits_for, request_counts: { completed, failed } }) {
  if (waits_for) return "queued";
  if (status !== "completed" || !failed) return status;
  return completed ? "partly_failed" : "failed";
}

function batchCard(batch) {
  const { id, status, errors } = batch;
  const { total, completed, failed } = batch.request_counts;
  const isCutShort = status !== "completed" && batch.error_file_id;
  const unanswered = batch.unanswered ?? (isCutShort ? failed : 0); // older ones kept no count
  const reallyFailed = ["cancelling", "finalizing"].includes(status) ? null : failed - unanswered;
  const cancel = () => post(`v1/batches/${id}/cancel`).then(refresh);
  const file = (name, file) =>
    file &&
    action(id, name, () => download(`v1/files/${file}/content`, `${id}_${name}.jsonl`).catch(gone));
  const listed = errors?.data.map((error) => h("li", {}, error.message));
  return card(
    id,
    batch.metadata?.description || batch.endpoint,
    stateOf(batch),
    note(`${id} · ${moment(batch.created_at)}`),
    h("progress", {
      max: total || 1,
      value: completed + (status === "in_progress" ? failed : 0),
      ariaLabel: "Progress",
    }),
    facts({
      Answered: total ? `${count(completed)} of ${count(total)}` : "–",
      Failed: reallyFailed === null ? "–" : count(reallyFailed),
      [status.startsWith("cancel") ? "Cancelled" : "Not run"]: unanswered && count(unanswered),
      Tokens: count(batch.usage.total_tokens),
    }),
    batch.waits_for && note(`It waits for ${batch.waits_for}.`),
    listed && h("ul", { className: "problem", tabIndex: 0 }, listed),
    listed?.length >= MOST_ERRORS && note("Checking stopped at these errors."),
    row(
      ["validating", "in_progress"].includes(status) && action(id, "Cancel", cancel),
      file("Output", batch.output_file_id),
      file("Errors", batch.error_file_id),
    ),
    problemAt(id),
  );
}

function gone(error) {
  throw error.status === 404 ? new Error("That file has been deleted, or has expired.") : error;
}

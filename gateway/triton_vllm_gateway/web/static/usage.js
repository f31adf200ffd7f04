// Usage as a bar for each day, stacked by model or key, above a table of the totals.

import { download, get } from "./api.js";
import { h } from "./dom.js";
import { action, bound, choice, count, note, problemAt, utcDay } from "./parts.js";
import { attempt } from "./screen.js";

const DAY_MS = 86_400_000;
const COLOURS = 6; // in style.css. The last is for all the rest
const COUNTS = ["requests", "prompt_tokens", "completion_tokens"];
const MEASURES = {
  tokens: (row) => row.prompt_tokens + row.completion_tokens,
  requests: (row) => row.requests,
};

const sum = (rows, measure) => rows.reduce((total, row) => total + measure(row), 0);
const colour = (place) => `series-${Math.min(place, COLOURS - 1)}`;

const chosen = { unit: "tokens", group: "model", days: "30" };
let report = null;

/** In UTC, as the gateway counts them, and oldest first. */
function chosenDays() {
  const length = Number(chosen.days);
  return Array.from({ length }, (_, place) => utcDay(Date.now() - (length - 1 - place) * DAY_MS));
}

export async function refresh() {
  const days = chosenDays();
  const { data } = await get(`usage?start=${days[0]}`);
  if (days.length === Number(chosen.days)) report = { days, data };
}

export function view() {
  const { unit, group } = chosen;
  const series = [...Map.groupBy(report?.data ?? [], (row) => row[group])];
  series.sort(([, a], [, b]) => sum(b, MEASURES[unit]) - sum(a, MEASURES[unit]));
  const periods = ["7", "30", "90"].map((days) => [days, `${days} days`]);
  const save = () => download(`usage?format=csv&start=${chosenDays()[0]}`, "usage.csv");
  return h(
    "div",
    { className: "card" },
    h(
      "div",
      { className: "row choices" },
      choice("Show", bound(chosen, "unit"), [
        ["tokens", "Tokens"],
        ["requests", "Requests"],
      ]),
      choice("By", bound(chosen, "group"), [
        ["model", "Model"],
        ["key", "Key"],
      ]),
      choice(
        "Period",
        bound(chosen, "days", () => attempt("usage", refresh)),
        periods,
      ),
      action("usage", "Download CSV", save),
    ),
    problemAt("usage"),
    report && !series.length && note("Nothing was used in this period."),
    series.length > 0 && [chart(report.days, series, unit), totals(series, group)],
  );
}

function chart(days, series, unit) {
  const onDay = (day) => series.map(([, rows]) => rows.filter((row) => row.day === day));
  const stacks = days.map((day) => onDay(day).map((rows) => sum(rows, MEASURES[unit])));
  const most = Math.max(1, ...stacks.map((stack) => sum(stack, Number)));
  const step = 10 ** Math.floor(Math.log10(most));
  const top = Math.ceil(most / step) * step;

  function bar(stack, day) {
    const pieces = stack.map((value, place) => {
      const title = `${day} UTC, ${series[place][0]}: ${count(value)} ${unit}`;
      const style = `height: ${(100 * value) / top}%`;
      return value && h("div", { className: colour(place), title, style });
    });
    return h("div", {}, pieces);
  }

  const labels = (className, texts) =>
    h(
      "div",
      { className },
      texts.map((text) => h("span", {}, text)),
    );
  return h(
    "div",
    { className: "chart", role: "img", ariaLabel: `The ${unit} of each day, at most ${most}` },
    labels(
      "scale",
      [top, top / 2, 0].map((value) => count(value)),
    ),
    h(
      "div",
      { className: "bars" },
      stacks.map((stack, place) => bar(stack, days[place])),
    ),
    labels("days", [days[0], `${days.at(-1)} (UTC)`]),
  );
}

function totals(series, group) {
  const headings = [group === "key" ? "Key" : "Model", "Requests", "Prompt", "Completion"];
  const line = (key, name, rows) =>
    h(
      "tr",
      { key },
      h("td", {}, name),
      COUNTS.map((field) => h("td", {}, count(sum(rows, (row) => row[field])))),
    );
  const swatch = (place) => h("span", { className: `swatch ${colour(place)}` });
  return h(
    "table",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        headings.map((text) => h("th", {}, text)),
      ),
    ),
    h(
      "tbody",
      {},
      series.map(([name, rows], place) => line(name, [swatch(place), name], rows)),
    ),
    h(
      "tfoot",
      {},
      line(
        "",
        "Total",
        series.flatMap(([, rows]) => rows),
      ),
    ),
  );
}

// Usage as a bar for each day, stacked by model or key, above a table of the totals.

import { download, get } from "./api.js";
import { byId, count, element, note, redraw, table } from "./dom.js";

const DAY_MS = 86_400_000;
const COLOURS = 6; // in style.css. The last is for all the rest
const COUNTS = ["requests", "prompt_tokens", "completion_tokens"];
const MEASURES = {
  tokens: (row) => row.prompt_tokens + row.completion_tokens,
  requests: (row) => row.requests,
};

const sum = (rows, measure) => rows.reduce((total, row) => total + measure(row), 0);
const colour = (place) => `series-${Math.min(place, COLOURS - 1)}`;

/** In UTC, as the gateway counts them, and oldest first. */
function chosenDays() {
  const length = Number(byId("days").value);
  const day = (ago) => new Date(Date.now() - ago * DAY_MS).toISOString().slice(0, 10);
  return Array.from({ length }, (_, place) => day(length - 1 - place));
}

export async function refresh() {
  const days = chosenDays();
  const { data } = await get(`usage?start=${days[0]}`);
  const [unit, group] = [byId("measure").value, byId("group").value];
  redraw(byId("usage-report"), [data, days, unit, group], () => {
    if (!data.length) return [note("Nothing was used in this period.")];
    const series = [...Map.groupBy(data, (row) => row[group])];
    series.sort(([, a], [, b]) => sum(b, MEASURES[unit]) - sum(a, MEASURES[unit]));
    return [chart(days, series, unit), totals(series, group)];
  });
}

function chart(days, series, unit) {
  const onDay = (day) => series.map(([, rows]) => rows.filter((row) => row.day === day));
  const stacks = days.map((day) => onDay(day).map((rows) => sum(rows, MEASURES[unit])));
  const most = Math.max(1, ...stacks.map((stack) => sum(stack, Number)));
  const step = 10 ** Math.floor(Math.log10(most));
  const top = Math.ceil(most / step) * step;

  function bar(stack, day) {
    const pieces = stack.map((value, place) => {
      const title = `${day}, ${series[place][0]}: ${count(value)} ${unit}`;
      const piece = element("div", { className: colour(place), title });
      piece.style.height = `${(100 * value) / top}%`;
      return value && piece;
    });
    return element("div", {}, pieces);
  }

  const labels = (className, texts) =>
    element("div", { className }, texts.map((text) => element("span", {}, text)));
  return element(
    "div",
    { className: "chart", role: "img", ariaLabel: `The ${unit} of each day, at most ${most}` },
    labels("scale", [top, top / 2, 0].map((value) => count(value))),
    element("div", { className: "bars" }, stacks.map((stack, place) => bar(stack, days[place]))),
    labels("days", [days[0], days.at(-1)]),
  );
}

function totals(series, group) {
  const headings = [group === "key" ? "Key" : "Model", "Requests", "Prompt", "Completion"];
  const cells = ([name, rows], place) => [
    [element("span", { className: `swatch ${colour(place)}` }), name],
    ...COUNTS.map((field) => count(sum(rows, (row) => row[field]))),
  ];
  return table(headings, series.map(cells));
}

byId("usage-choices").addEventListener("change", refresh);
byId("usage-csv").addEventListener("click", () =>
  download(`usage?format=csv&start=${chosenDays()[0]}`, "usage.csv"),
);

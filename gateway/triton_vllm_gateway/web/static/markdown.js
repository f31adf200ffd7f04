// The Markdown that models write, as elements. HTML stays text, and no picture is loaded.

import { element, table } from "./dom.js";

const MAX_DEPTH = 12;
const FENCE = /^ {0,3}(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Each span is bounded, so that a long line of stray marks takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|[\]#])/,
    /`(?<code>[^`\n]{1,999})`/,
    /!?\[(?<label>[^[\]\n]{1,999})\]\((?<href>https?:\/\/[^\s()]{1,2000})\)/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:[^*\n]{0,999}?[^\s*_])??)\k<mark>(?!\w)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export const renderMarkdown = (text) => blocks(text.split(/\r?\n/), 0);

function spans(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const parts = [];
  let done = 0;
  for (const match of text.matchAll(SPAN)) {
    parts.push(text.slice(done, match.index), span(match.groups, depth + 1));
    done = match.index + match[0].length;
  }
  return [...parts, text.slice(done)];
}

function span(found, depth) {
  const { escaped, code, label, href } = found;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (href) return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label);
  const tag = ["strong", "del", "em"].find((each) => found[each]);
  return element(tag, {}, spans(found[tag], depth));
}

/** Each reader below takes its own lines off the front of `lines`. */
function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const made = [];
  while (lines.length) {
    if (lines[0].trim()) made.push((readerOf(lines) ?? paragraph)(lines, depth + 1));
    else lines.shift();
  }
  return made;
}

function readerOf([line, next = ""]) {
  if (FENCE.test(line)) return codeBlock;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return line.includes("|") && TABLE_RULE.test(next) ? pipeTable : null;
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

function paragraph(lines) {
  const own = takeWhile(lines, (line) => line.trim() && !readerOf(lines));
  return element("p", {}, spans(own.join("\n")));
}

function codeBlock(lines) {
  const [, fence] = lines.shift().match(FENCE);
  const own = takeWhile(lines, (line) => !line.trim().startsWith(fence));
  lines.shift();
  return element("pre", { tabIndex: 0 }, element("code", {}, own.join("\n")));
}

function heading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return element(`h${Math.min(marks.length + 1, 6)}`, {}, spans(text));
}

function rule(lines) {
  lines.shift();
  return element("hr");
}

function quote(lines, depth) {
  const own = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(own, depth));
}

function list(lines, depth) {
  const [, start] = lines[0].match(ITEM);
  const items = [];
  for (let match; (match = lines[0]?.match(ITEM)) && !match[1] === !start; ) {
    const first = lines.shift().slice(match[0].length);
    const deeper = " ".repeat(match[0].search(/\S/) + 2);
    const indent = new RegExp(`^ {0,${match[0].length}}`);
    const rest = takeWhile(lines, (line) => !line.trim() || line.startsWith(deeper));
    const own = [first, ...rest.map((line) => line.replace(indent, ""))];
    items.push(element("li", {}, blocks(own, depth)));
  }
  return start ? element("ol", { start }, items) : element("ul", {}, items);
}

function pipeTable(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line) => cells(line).map((cell) => spans(cell.trim()));
  const [headings] = lines.splice(0, 2);
  return table(row(headings), takeWhile(lines, (line) => line.includes("|")).map(row));
}

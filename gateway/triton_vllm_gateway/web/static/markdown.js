// An answer's Markdown, which the gateway parses. While it grows, only its last blocks are sent.

import { get } from "./api.js";
import { h } from "./dom.js";
import { drawSoon } from "./screen.js";

const OPEN_BLOCKS = 2; // what follows may still change these
const PAUSE_MS = 80;
const RETRY_MS = 3000;

const parsed = new WeakMap();

const described = (node) => (node.map ? h(node[0], node[1], node.slice(2).map(described)) : node);

/** It is plain text for as long as the gateway does not answer. */
export function markdown(answer, isWhole) {
  if (!parsed.has(answer)) parsed.set(answer, { settled: [], start: 0, open: null, text: "" });
  const state = parsed.get(answer);
  const isStale = answer.text !== state.text || (isWhole && state.start > 0);
  if (isStale && !state.isBusy) parse(state, answer.text, isWhole);
  const rest = answer.text.slice(state.start);
  return [state.settled, state.open ?? (rest && h("p", {}, rest))];
}

/** A whole answer is parsed from its start, since a link may be defined after its use. */
async function parse(state, text, isWhole) {
  state.isBusy = true;
  const [start, settled] = isWhole ? [0, []] : [state.start, state.settled];
  try {
    const blocks = await get("page/markdown", {
      method: "POST",
      body: { text: text.slice(start) },
    });
    const closed = blocks.splice(0, isWhole ? 0 : Math.max(blocks.length - OPEN_BLOCKS, 0));
    const lines = text.slice(start).split(/(?<=\n|\r(?!\n))/, closed.length && blocks[0][0]);
    state.settled = [...settled, ...closed.map(([, node]) => described(node))];
    state.open = blocks.map(([, node]) => described(node));
    Object.assign(state, { start: start + lines.join("").length, text });
  } catch {
    state.open = null;
  }
  drawSoon();
  await new Promise((resolve) => setTimeout(resolve, state.open ? PAUSE_MS : RETRY_MS));
  state.isBusy = false;
  drawSoon();
}

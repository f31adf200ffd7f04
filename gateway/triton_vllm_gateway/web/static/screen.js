// Draws the page from its state, and keeps what each action is doing, or why it failed.

import { patch } from "./dom.js";

const NEAR_END_PX = 40;

let view = () => [];
let frame = 0;
let isPressed = false;

export function show(chosen) {
  view = chosen;
  document.body.replaceChildren();
  draw();
}

/** A log follows its end, unless the reader has scrolled away, selects or presses. */
export function draw() {
  cancelAnimationFrame(frame);
  frame = 0;
  const before = document.querySelector("[role=log]");
  const isAway = before?.scrollHeight - before?.scrollTop - before?.clientHeight > NEAR_END_PX;
  const isSelected = !getSelection().isCollapsed && before?.contains(getSelection().anchorNode);
  patch(document.body, view().filter(Boolean));
  const log = document.querySelector("[role=log]");
  if (log && (log !== before || !(isAway || isSelected || isPressed))) scrollToEnd();
}

export function drawSoon() {
  frame ||= requestAnimationFrame(draw);
}

export function scrollToEnd() {
  const log = document.querySelector("[role=log]");
  log.scrollTop = log.scrollHeight;
}

/** By the place on the page where each began: `{ isBusy }` or `{ error }`. */
export const attempts = new Map();

export async function attempt(place, work) {
  if (attempts.get(place)?.isBusy) return;
  attempts.set(place, { isBusy: true });
  try {
    await work();
    attempts.delete(place);
  } catch (error) {
    attempts.set(place, { error });
  }
  draw();
  const problem = attempts.has(place) && document.getElementById(`problem of ${place}`);
  if (problem) problem.scrollIntoView({ block: "nearest" });
}

// After the elements' own handlers, which therefore only change the state.
for (const type of ["click", "input", "submit"]) addEventListener(type, draw);
addEventListener("pointerdown", () => (isPressed = true));
for (const type of ["pointerup", "pointercancel"])
  addEventListener(type, () => (isPressed = false));

// Chooses the view, keeps it fresh, and shows what goes wrong.

import { KeyNeeded, apiKey } from "./api.js";
import * as batches from "./batches.js";
import * as chat from "./chat.js";
import { byId } from "./dom.js";
import * as models from "./models.js";
import * as usage from "./usage.js";

const VIEWS = new Map(Object.entries({ chat, models, batches, usage }));
const REFRESH_MS = 2000;

let timer;
let problemPasses = false; // whether the next refresh that succeeds takes the message away

const chosenView = () => (VIEWS.has(location.hash.slice(1)) ? location.hash.slice(1) : "chat");
const isAskingForKey = () => !byId("key-form").hidden;

function say(problem, passes = false) {
  const line = byId("problem");
  if (line.textContent !== problem) line.textContent = problem;
  line.hidden = !problem;
  problemPasses = passes;
}

function report(error, passes) {
  if (!(error instanceof KeyNeeded)) return say(error.message, passes);
  if (isAskingForKey()) return;
  say(apiKey.get() ? error.message : "");
  apiKey.forget();
  byId("key-form").hidden = false;
  layOut();
  byId("key").focus();
}

function layOut() {
  for (const section of document.querySelectorAll("[data-view]")) {
    section.hidden = isAskingForKey() || section.dataset.view !== chosenView();
  }
  for (const link of document.querySelectorAll("nav a")) {
    link.setAttribute("aria-current", link.hash === `#${chosenView()}` ? "page" : "false");
  }
  byId("forget-key").hidden = !apiKey.get();
}

async function refresh() {
  if (!document.hidden && !isAskingForKey()) {
    try {
      await VIEWS.get(chosenView()).refresh();
      if (problemPasses) say("");
    } catch (error) {
      report(error, true);
    }
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
}

function showView() {
  say("");
  layOut();
  refresh();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[ -~]+$/.test(key)) return say("A key has only ASCII characters. Check what you pasted.");
  apiKey.set(key);
  byId("key").value = "";
  byId("key-form").hidden = true;
  showView();
  byId("message").focus();
});
byId("forget-key").addEventListener("click", () => {
  apiKey.forget();
  location.reload(); // so that nothing of that key's stays on the screen
});
addEventListener("hashchange", showView);
// So a view's buttons need no error handling of their own.
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  report(event.reason, false);
});
showView();

// One key's chats and settings, in the browser's storage. Each chat is an item of its own, so
// that tabs do not write over each other's.

import { session } from "./api.js";
import { draw } from "./screen.js";

const VERSION = 1;
const USUAL = { model: "", rival: "", system: "", temperature: "0.7", maxTokens: "", stop: "" };

/** A chat has `turns`. Each has a `question`, and an answer for each model that was asked. */
export const kept = { chats: new Map(), current: null, settings: { ...USUAL } };

/** The chats that are being answered, each with the means to stop that. */
export const running = new Map();

const prefix = () => `triton-vllm ${location.pathname} ${session.key.id} ${VERSION} `;
const isMine = (item) => item.startsWith(prefix());
const items = () => [...Object.keys(localStorage), ...unsaved.keys()].filter(isMine);
const isEmpty = (chat) => !chat.turns.length && !chat.draft;

/** The items that the storage had no room for, with their values. */
const unsaved = new Map();
export const hasUnsaved = () => [...unsaved.keys()].some(isMine);

/** Tries the unsaved ones again, as this may have made room. */
function write(name, value) {
  unsaved.delete(prefix() + name);
  for (const [item, each] of [[prefix() + name, value], ...unsaved]) {
    try {
      if (each) localStorage.setItem(item, JSON.stringify(each));
      else localStorage.removeItem(item);
      unsaved.delete(item);
    } catch {
      unsaved.set(item, each);
    }
  }
}

/** Also takes up what other tabs have changed. */
export function load() {
  const read = (item) => JSON.stringify(unsaved.get(item)) ?? localStorage[item];
  const stored = new Map(items().map((item) => [item.slice(prefix().length), read(item)]));
  Object.assign(kept.settings, USUAL, JSON.parse(stored.get("settings") ?? "{}"));
  stored.delete("settings");
  for (const id of new Set([...kept.chats.keys(), ...stored.keys()])) {
    const chat = kept.chats.get(id);
    if (running.has(chat) || stored.get(id) === JSON.stringify(chat)) continue;
    if (stored.has(id)) kept.chats.set(id, JSON.parse(stored.get(id)));
    else if (!isEmpty(chat)) kept.chats.delete(id);
  }
  open(sessionStorage.getItem(`${prefix()}current`) ?? newestFirst()[0]?.id);
}

export const newestFirst = () => [...kept.chats.values()].sort((a, b) => b.id - a.id);

/** Any other id opens a new one. */
export function open(id) {
  const unused = newestFirst().find(isEmpty) ?? { id: `${Date.now()}`, turns: [], draft: "" };
  kept.current = kept.chats.get(id) ?? unused;
  kept.chats.set(kept.current.id, kept.current);
  sessionStorage.setItem(`${prefix()}current`, kept.current.id);
}

export const saveSettings = () => write("settings", kept.settings);

export function save(chat) {
  if (kept.chats.get(chat.id) === chat) write(chat.id, !isEmpty(chat) && chat);
}

export function remove(chat) {
  running.get(chat)?.abort();
  kept.chats.delete(chat.id);
  write(chat.id, null);
  open(newestFirst()[0]?.id);
}

export function removeAll() {
  newestFirst().forEach(remove);
  write("settings", null);
  items().forEach((item) => localStorage.removeItem(item));
  load();
}

addEventListener("pagehide", () => running.forEach((_, chat) => save(chat)));
addEventListener("focus", () => {
  if (!session.key) return;
  load();
  draw();
});

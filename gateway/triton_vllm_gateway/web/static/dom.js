// Every element is built here, and a string always becomes text, never markup.

export const byId = (id) => document.getElementById(id);

export const count = new Intl.NumberFormat("en").format;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter(Boolean));
  return made;
}

export const badge = (state) =>
  element("span", { className: `badge ${state}` }, state.replace("_", " "));

export const note = (text) => element("p", { className: "muted" }, text);

export function facts(pairs) {
  const fact = ([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", {}, Object.entries(pairs).map(fact));
}

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const head = element("thead", {}, row("th", headings));
  const body = element("tbody", {}, rows.map((cells) => row("td", cells)));
  return element("div", { className: "table", tabIndex: 0 }, element("table", {}, head, body));
}

const drawn = new WeakMap();

/** Draws only what has changed, and keeps the keyboard's place among the buttons. */
export function redraw(parent, data, draw) {
  const state = JSON.stringify(data);
  if (drawn.get(parent) === state) return;
  drawn.set(parent, state);
  const focused = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren(...draw());
  if (focused) byId(focused)?.focus();
}

// Views describe elements, and `patch` changes only what differs. So selections, clicks, focus and
// what was typed outlast a refresh. A string always becomes text, never markup.

/** `key` tells siblings apart. Children that are false, null or empty are left out. */
export const h = (tag, props = {}, ...children) => ({
  tag,
  props,
  children: children.flat(Infinity).filter(Boolean),
});

const described = new WeakMap();

function identity(description) {
  const { tag, props } = description;
  return tag ? `${tag} ${props.key ?? props.className?.split(" ")[0]}` : "text";
}

export function patch(parent, children) {
  const oldNodes = [...parent.childNodes].reverse();
  const spare = Map.groupBy(oldNodes, (node) => identity(described.get(node) ?? ""));
  const nodes = children.map((child) => {
    const old = spare.get(identity(child))?.pop();
    if (!child.tag) return patchText(old ?? new Text(), child);
    return patchElement(old ?? document.createElement(child.tag), child);
  });
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return node;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
  return node;
}

function patchElement(node, description) {
  const old = described.get(node);
  if (old === description) return node;
  described.set(node, description);
  // Before the properties, since a select's value needs its options.
  if (description.children.length || old?.children.length) patch(node, description.children);
  for (const name of Object.keys({ ...old?.props, ...description.props })) {
    const value = description.props[name];
    const isSame = old && (name === "value" ? node.value : old.props[name]) === value;
    if (!isSame && name !== "key" && (old || value !== undefined)) node[name] = value ?? "";
  }
  return node;
}

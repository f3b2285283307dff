// Builds nodes, and brings the page up to date with them. What comes from the server only ever becomes a text node or an
// attribute's value, never markup.
"use strict";

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const quiet = (...children) => html("div", { class: "quiet" }, ...children);
const pill = (text) => html("span", { class: "pill" }, text);

// Lets a long name wrap after its dots and underscores.
const breakable = (name) => name.split(/(?<=[._/])/).flatMap((part, at) => (at ? [html("wbr", {}), part] : [part]));

// A node is known by its `data-key`, or else by its place among the nodes of its kind.
function keyed(nodes) {
  const seen = new Map();
  return nodes.map((node) => {
    const kind = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return [`${seen.get(kind)} ${kind}`, node];
  });
}

function patchNode(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = wanted.data;
    return;
  }
  for (const { name } of [...node.attributes]) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patchChildren(node, [...wanted.childNodes]);
}

// Moving a node takes the focus and the selection from it, so the others are moved around it.
const isInUse = (node) => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);

function patchChildren(parent, wanted) {
  const present = new Map(keyed([...parent.childNodes]));
  const nodes = keyed(wanted).map(([key, fresh]) => {
    const node = present.get(key);
    present.delete(key);
    if (node) patchNode(node, fresh);
    return node ?? fresh;
  });
  for (const node of present.values()) node.remove();
  let next = parent.firstChild;
  const liesAhead = (node) => next?.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;
  for (const node of nodes) {
    if (node === next || (isInUse(node) && liesAhead(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// Changes only what differs, so the focus, the selection and the scroll positions outlast a refresh.
function patch(parent, ...wanted) {
  const focused = document.activeElement;
  patchChildren(parent, wanted.filter(Boolean));
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
}

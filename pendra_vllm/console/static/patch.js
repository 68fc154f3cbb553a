// Makes the page match a fresh copy. Nodes stay where they are, so focus, typing and scrolling do.

const USERS_OWN = ["open", "data-edited"];

export function patchChildren(shown, wanted) {
  const ids = new Set([...wanted.children].map((child) => child.id));
  for (const child of [...shown.children]) if (child.id && !ids.has(child.id)) child.remove();
  let next = shown.firstChild;
  for (const node of [...wanted.childNodes]) {
    const twin = findTwin(node, next);
    if (!twin) {
      shown.insertBefore(node, next);
      continue;
    }
    removeBetween(next, twin);
    patch(twin, node);
    next = twin.nextSibling;
  }
  removeBetween(next, null);
}

// Only an element with an id may pass over another, and text passes over nothing.
function findTwin(node, from) {
  for (let at = from; at; at = at.nextSibling) {
    if (at.nodeName === node.nodeName && at.id === node.id) return at;
    if (!node.tagName || (at.id && !node.id)) break;
  }
}

function removeBetween(first, end) {
  for (let at = first, after; at !== end; at = after) {
    after = at.nextSibling;
    at.remove();
  }
}

function patch(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  if (!shown.tagName) return void (shown.data = wanted.data);
  // A field follows its setting, unless it holds something that the user typed.
  if (shown.tagName === "INPUT" && shown.value === shown.defaultValue) shown.value = wanted.value;
  for (const name of new Set([...shown.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (USERS_OWN.includes(name) || value === shown.getAttribute(name)) continue;
    value === null ? shown.removeAttribute(name) : shown.setAttribute(name, value);
  }
  patchChildren(shown, wanted);
}

// Views describe elements with h(), and the page is patched to match, so focus, selection and
// scrolling survive. A string can only ever become a text node.

/** h("button.primary", {onclick}, "Send"). A new `key` makes a new element; `after` gets it. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const names = [...classes, props?.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: names || null }, children: children.flat(Infinity) };
}

const described = new WeakMap();
let root, view, callbacks;
let isDue = false;

export function mount(element, describe) {
  [root, view] = [element, describe];
  redraw();
}

/** Draws once in the next frame, however often it is called. A hidden tab draws nothing. */
export function redraw() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    callbacks = [];
    patchChildren(root, [view()].flat());
    for (const callback of callbacks) callback();
  });
}

function patchChildren(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    const node = child?.tag ? element(old, child) : text(old, child);
    if (!old) parent.append(node);
    else if (node !== old) old.replaceWith(node);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function text(old, value) {
  const content = value == null || value === false ? "" : String(value);
  if (!(old instanceof Text)) return new Text(content);
  if (old.data !== content) old.data = content;
  return old;
}

function element(old, { tag, props, children }) {
  const fits = old?.localName === tag && described.get(old).key === props.key;
  const node = fits ? old : document.createElement(tag);
  const before = described.get(node) ?? {};
  patchChildren(node, children);
  for (const name of Object.keys({ ...before, ...props })) {
    if (name === "value" || props[name] !== before[name]) assign(node, name, props[name]);
  }
  described.set(node, props);
  if (props.after) callbacks.push(() => props.after(node, !fits));
  return node;
}

function assign(node, name, value) {
  if (name === "key" || name === "after") return;
  if (name.startsWith("on")) node[name] = value && ((event) => (value(event), redraw()));
  else if (name === "style") node.style.cssText = value ?? "";
  else if (name === "value") node.value === value || (node.value = value ?? "");
  else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
  else node.setAttribute(name, value);
}

/** For `after`: moves the focus to an element when it appears. */
export function focusIfNew(node, isNew) {
  if (isNew) node.focus();
}

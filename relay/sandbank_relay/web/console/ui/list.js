import { h, redraw } from "./dom.js";
import { count } from "./format.js";

const SPARE_ROWS = 6;
let lists = 0;

/** A list of any length that draws only the rows in sight. Styles give their height, as --row. */
export class List {
  #id = `list-${++lists}`;
  #top = 0;
  #height = 800;
  #row = 30;
  #items = [];
  #active = null;
  #first = null;
  #isFollowing;

  /** A `live` list stays at its end until the user leaves it. */
  constructor({ label, identify, open, live = false }) {
    Object.assign(this, { label, identify, open, live });
    this.#isFollowing = live;
  }

  view(items, row, empty) {
    this.#place(items);
    const start = Math.max(0, Math.floor(this.#top / this.#row) - SPARE_ROWS);
    const shown = items.slice(start, start + Math.ceil(this.#height / this.#row) + 2 * SPARE_ROWS);
    const active = shown.findIndex((item) => this.identify(item) === this.#active);
    const option = (item, offset) =>
      h("div.row", {
        id: `${this.#id}-${start + offset}`,
        role: "option",
        "aria-selected": offset === active,
        "aria-posinset": start + offset + 1,
        "aria-setsize": items.length,
        onmousedown: () => this.#choose(item), // By the end of a click, the row may have moved on.
      }, row(item));
    const extent = `height: calc(${items.length} * var(--row)); padding-top: calc(${start} * var(--row))`;
    return h("div.list", { key: this.#id },
      h("div.scroller", {
        role: "listbox",
        tabindex: 0,
        "aria-label": this.label,
        "aria-activedescendant": active < 0 ? null : `${this.#id}-${start + active}`,
        onscroll: ({ target }) => this.#scrolled(target),
        onkeydown: (event) => this.#pressed(event),
        after: (node) => this.#measure(node),
      }, h("div", { style: extent }, shown.map(option))),
      !items.length && h("p.empty", null, empty),
      this.live && !this.#isFollowing && this.#top < this.#end &&
        h("button.latest", { onclick: () => (this.#isFollowing = true) },
          `↓ ${count(Math.ceil((this.#end - this.#top) / this.#row))} later`));
  }

  get #end() {
    return Math.max(0, this.#items.length * this.#row - this.#height);
  }

  /** Keeps the same row at the top when rows before it come or go. */
  #place(items) {
    if (this.live && !this.#isFollowing && items !== this.#items && this.#first) {
      const index = items.indexOf(this.#first.item);
      if (index >= 0) this.#top += (index - this.#first.index) * this.#row;
    }
    this.#items = items;
    this.#top = this.#isFollowing ? this.#end : Math.min(this.#top, this.#end);
    const index = Math.floor(this.#top / this.#row);
    this.#first = { index, item: items[index] };
  }

  #measure(node) {
    if (!node.clientHeight) return;
    const row = parseFloat(getComputedStyle(node).getPropertyValue("--row"));
    if (row !== this.#row || node.clientHeight !== this.#height) redraw();
    this.#top *= row / this.#row; // The same rows stay in sight when they get taller.
    [this.#row, this.#height] = [row, node.clientHeight];
    if (Math.abs(node.scrollTop - this.#top) > 1) node.scrollTop = this.#top;
    this.#top = node.scrollTop;
  }

  #scrolled(node) {
    if (Math.abs(node.scrollTop - this.#top) <= 1) return;
    this.#top = node.scrollTop;
    this.#isFollowing = this.live && this.#top >= this.#end - 2;
  }

  #choose(item) {
    this.#active = this.identify(item);
    this.#isFollowing = false;
    this.open(item);
  }

  #pressed(event) {
    const items = this.#items;
    const page = Math.floor(this.#height / this.#row);
    const at = items.findIndex((item) => this.identify(item) === this.#active);
    if (event.key === "Enter" && at >= 0) return this.#choose(items[at]);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity }[event.key];
    if (!step || !items.length) return;
    event.preventDefault();
    const inSight = Math.ceil(this.#top / this.#row) + (step > 0 ? -1 : page);
    const from = at >= 0 ? at : Math.min(inSight, items.length);
    const to = Math.max(0, Math.min(items.length - 1, from + step));
    this.#active = this.identify(items[to]);
    this.#isFollowing = this.live && event.key === "End";
    this.#top = Math.max((to + 1) * this.#row - this.#height, Math.min(this.#top, to * this.#row));
  }
}

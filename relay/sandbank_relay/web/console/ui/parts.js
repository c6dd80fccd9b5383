// The small pieces that several views share.
import { h } from "./dom.js";
import { clock, date } from "./format.js";

const NAME_END = 6;
const TONES = {
  good: ["acknowledged", "answered", "success", "ok", "live", "open", "approved"],
  busy: ["running", "claimed", "delivered", "loading"],
  warn: ["pending", "waiting", "unanswered", "blocked", "reconnecting", "behind", "steer", "unknown", "interrupted", "answered late"],
  bad: ["dead", "refused", "failure", "failed", "deadlocked", "stalled"],
};

export const tone = (word) => Object.keys(TONES).find((key) => TONES[key].includes(word)) ?? "plain";
export const badge = (word) => h("span.badge", { class: tone(word) }, word);
export const time = (at) => h("span.time", { title: date(at) }, clock(at));
export const code = (text) => h("bdi.code", null, text.slice(0, 300));
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", null, part) : part));
export const route = (from, to) =>
  h("span.route", null, name(from), h("span.faint", null, " → "), to ? name(to) : h("i", null, "everyone"));
export const heads = (...titles) => h("div.row.heads", null, titles.map((title) => h("span", null, title)));
export const section = (title, ...content) => h("section", null, h("h3", null, title), content);
export const block = (text) => h("pre", { tabindex: 0 }, text);
/** For output, whose end is what explains a failure. */
export const blockAtEnd = (text) => h("pre", { key: "end", tabindex: 0, after: (node, isNew) => isNew && (node.scrollTop = node.scrollHeight) }, text);
export const caveat = (search) => search.caveat && h("span.caveat", null, search.caveat);
export const gap = (row) => h("span.gap", null, row.text);

/** A name that does not fit loses its middle, since names often differ only at their end. */
export function name(text) {
  const letters = [...text];
  if (letters.length <= 2 * NAME_END) return h("bdi.name", { title: text }, text);
  const parts = [letters.slice(0, -NAME_END), letters.slice(-NAME_END)];
  return h("bdi.name.long", { title: text }, parts.map((part) => h("span", null, part.join(""))));
}

/** A unified diff, with its added and removed lines in colour. */
export function diff(text) {
  const look = (line) => (/^(diff |--- |\+\+\+ )/.test(line) ? "file" : { "+": "added", "-": "removed", "@": "hunk" }[line[0]]);
  return h("pre.diff", { tabindex: 0 }, text.split(/(?<=\n)/).map((line) => (look(line) ? h("span", { class: look(line) }, line) : line)));
}

/** A description list of the facts that have a value. */
export const facts = (entries) =>
  h("dl", null, Object.entries(entries).filter(([, value]) => value)
    .map(([term, value]) => [h("dt", null, term), h("dd", null, value)]));

export const search = (filter, label) =>
  h("input.search", {
    type: "search",
    placeholder: `${label}  ( / )`,
    "aria-label": label,
    value: filter.query,
    oninput: ({ target }) => (filter.query = target.value),
  });

/** Chooses `filter[key]` from `values`, or "" for all. */
export const choice = (filter, key, all, values, label = `Filter by ${key}`) =>
  h("select", { "aria-label": label, value: filter[key], onchange: ({ target }) => (filter[key] = target.value) },
    h("option", { value: "" }, all), values.map((value) => h("option", { value }, value)));

/** Wraps a costly function, to run again only when an argument has changed. */
export function remembering(compute) {
  let last, result;
  return (...inputs) => {
    if (!last || inputs.some((input, index) => input !== last[index])) result = compute(...inputs);
    last = inputs;
    return result;
  };
}

// The small pieces that several views share.
import { h } from "./dom.js";
import { clock, date } from "./format.js";

const TONES = {
  good: ["acknowledged", "answered", "success", "ok", "live", "open", "approved"],
  busy: ["running", "claimed", "delivered", "loading"],
  warn: ["pending", "waiting", "unanswered", "blocked", "reconnecting", "behind", "steer"],
  bad: ["dead", "refused", "failure", "failed", "deadlocked"],
};

export const tone = (word) => Object.keys(TONES).find((key) => TONES[key].includes(word)) ?? "plain";
export const badge = (word) => h("span.badge", { class: tone(word) }, word);
export const name = (text) => h("bdi.name", { title: text }, text);
export const time = (at) => h("span.time", { title: date(at) }, clock(at));
export const code = (text) => h("bdi.code", null, text.slice(0, 300));
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", null, part) : part));
export const route = (from, to) =>
  h("span.route", null, name(from), h("span.faint", null, " → "), to ? name(to) : h("i", null, "everyone"));
export const heads = (...titles) => h("div.row.heads", null, titles.map((title) => h("span", null, title)));
export const section = (title, ...content) => h("section", null, h("h3", null, title), content);
export const gap = (row) => h("span.gap", null, row.text);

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

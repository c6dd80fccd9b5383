const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const whole = new Intl.NumberFormat("en");
const monthAndDay = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });
const pad = (number, length = 2) => String(number).padStart(length, "0");

export const count = (number) => whole.format(number);
export const short = (number) => compact.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const dollars = (cost) => `$${cost.toFixed(!cost || cost >= 0.1 ? 2 : cost < 0.001 ? 4 : 3)}`;

const day = (at) => `${at.getFullYear()}-${pad(at.getMonth() + 1)}-${pad(at.getDate())}`;
const timeOfDay = (at) => [at.getHours(), at.getMinutes(), at.getSeconds()].map((part) => pad(part)).join(":");

export const date = (time) => `${day(new Date(time))} ${timeOfDay(new Date(time))}`;

/** Formats a time of today with milliseconds, and any other time with its date. */
export function clock(time) {
  const at = new Date(time);
  if (day(at) !== day(new Date())) return `${monthAndDay.format(at)} ${timeOfDay(at)}`;
  return `${timeOfDay(at)}.${pad(at.getMilliseconds(), 3)}`;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 3_600_000 ? `${Math.round(ms / 60_000)} min` : `${(ms / 3_600_000).toFixed(1)} h`;
}

/** The start of any JSON value, as text. */
export function excerpt(value, length = 2000) {
  const text = value == null ? "" : typeof value === "string" ? value : JSON.stringify(value);
  // Without the clone, the slice would keep the whole text in memory.
  return text.length > length ? structuredClone(`${text.slice(0, length)}…`) : text;
}

/** Whether `excerpt` may have left something out. */
export const isCut = (text) => text.endsWith("…");

/** Spells out the characters that could hide or reorder a part of what a person approves. */
export const revealed = (text) =>
  text.replace(/(?![\n\t]|\r\n)[\p{Cc}\p{Cf}]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);

const isMultiline = (value) => typeof value === "string" && value.includes("\n");

/** A value for reading. In an object, a text of several lines stands below its name, unescaped. */
export function pretty(value) {
  let text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  if (value && typeof value === "object" && !Array.isArray(value) && Object.values(value).some(isMultiline)) {
    const field = ([key, each]) => (isMultiline(each) ? `${key}:\n${each.replace(/^/gm, "  ")}` : `${key}: ${JSON.stringify(each)}`);
    text = Object.entries(value).map(field).join("\n");
  }
  return excerpt(text, 200_000);
}

/** Tells whether any of some texts holds the query in any case, as typed or as JSON would escape it. */
export function matcher(query) {
  const forms = [query.trim(), JSON.stringify(query.trim()).slice(1, -1)];
  const pattern = new RegExp(forms.map((form) => form.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|"), "i");
  return query.trim() ? (...texts) => texts.some((text) => text && pattern.test(text)) : () => true;
}

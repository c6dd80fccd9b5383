const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const whole = new Intl.NumberFormat("en");
const pad = (number, length = 2) => String(number).padStart(length, "0");

export const count = (number) => whole.format(number);
export const short = (number) => compact.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const dollars = (cost) => `$${cost.toFixed(!cost || cost >= 0.1 ? 2 : cost < 0.001 ? 4 : 3)}`;
export const date = (time) => new Date(time).toLocaleString();

export function clock(time) {
  const at = new Date(time);
  const seconds = [at.getHours(), at.getMinutes(), at.getSeconds()].map((part) => pad(part));
  return `${seconds.join(":")}.${pad(at.getMilliseconds(), 3)}`;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 3_600_000 ? `${Math.round(ms / 60_000)} min` : `${(ms / 3_600_000).toFixed(1)} h`;
}

/** The start of any JSON value, as text. */
export function excerpt(value, length = 2000) {
  const text = value == null ? "" : typeof value === "string" ? value : JSON.stringify(value);
  // A mere slice would keep the whole text in memory.
  return text.length > length ? structuredClone(`${text.slice(0, length)}…`) : text;
}

export const pretty = (value) =>
  excerpt(typeof value === "string" ? value : JSON.stringify(value, null, 2), 200_000);

/** Tells whether any of some texts holds the query, in any case. */
export function matcher(query) {
  const pattern = new RegExp(query.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");
  return query.trim() ? (...texts) => texts.some((text) => text && pattern.test(text)) : () => true;
}

// The parts of a session that the page reads as a whole, and not from events. Each `read` returns the rows.
import { excerpt } from "../ui/format.js";
import { SUPERVISOR_REQUESTS } from "./crew.js";
import { readAll } from "./relay.js";

export const MOST_JOBS = 10_000;
export const MOST_LETTERS = 1000;
const MOST_QUESTIONS = 10_000;
const VALUE_CHARACTERS = 300;

/** A table is stale after an event that `changedBy` matches, and always if `staleWhile(rows)`. */
export const tables = (call) => ({
  // Renewing a lock leaves no event.
  locks: { changedBy: /^lock\./, read: async () => (await call("lock.list")).locks, staleWhile: (locks) => locks.length > 0 },
  jobs: {
    changedBy: /^job\.|^agent\.(completed|restarted)/,
    read: () => readAll(call, "job.list", "jobs", MOST_JOBS, (job) =>
      ({ ...job, title: excerpt(job.title, 512), after: job.after.slice(0, 100), payload: excerpt(job.payload), result: excerpt(errorIn(job.result)) })),
    // A claim that expires leaves no event.
    staleWhile: (jobs) => jobs.some(({ state }) => state === "claimed"),
  },
  letters: {
    changedBy: /^message\.(dead|requeued)/,
    read: () => readAll(call, "message.dead", "letters", MOST_LETTERS, ({ message, ...letter }) =>
      ({ ...letter, message: { ...message, payload: excerpt(message.payload) } })),
  },
  context: { changedBy: /^context\./, read: contextReader(call) },
  questions: {
    changedBy: /^message\.(sent|replied|abandoned|dead)|^agent\./,
    read: async () => (await readAll(call, "message.questions", "questions", MOST_QUESTIONS, (question) => question))
      .filter(({ type, abandoned }) => !SUPERVISOR_REQUESTS.includes(type) && !abandoned),
    // A question fails a moment after its message has died, and that leaves no event.
    staleWhile: (questions) => questions.length > 0,
  },
});

/** Sandbank's client reports a failure as {error}. This returns only the text, which is easier to read. */
export const errorIn = (result) => (typeof result?.error === "string" && Object.keys(result).length === 1 ? result.error : result);

function contextReader(call) {
  const entries = new Map();
  let after = 0;
  return async () => {
    // A bounded number of pages, or a busy writer would keep this reading for ever.
    for (let pages = 0; pages < 110; pages++) {
      const { changes, cursor, reset } = await call("context.changes", { after });
      if (reset) entries.clear();
      for (const { key, value, version, changedBy, deleted } of changes) {
        entries.set(key, { key, version, changedBy, deleted, text: excerpt(value, VALUE_CHARACTERS) });
      }
      after = cursor;
      if (!changes.length) break;
    }
    return [...entries.keys()].sort().map((key) => entries.get(key));
  };
}

// The parts of a session that are read as they stand. Each `read` gives the new rows.
import { excerpt } from "../ui/format.js";
import { readAll } from "./relay.js";

export const MOST_JOBS = 10_000;
export const MOST_LETTERS = 1000;
const VALUE_CHARACTERS = 300;

/** `changedBy` names the events after which a table is stale. */
export const tables = (call) => ({
  locks: { changedBy: "lock.", read: async () => (await call("lock.list")).locks },
  jobs: {
    changedBy: "job.",
    read: () => readAll(call, "job.list", "jobs", MOST_JOBS, (job) =>
      ({ ...job, title: excerpt(job.title, 300), after: job.after.slice(0, 100), payload: excerpt(job.payload), result: excerpt(job.result) })),
  },
  letters: {
    changedBy: "message.dead",
    read: () => readAll(call, "message.dead", "letters", MOST_LETTERS, ({ message, ...letter }) =>
      ({ ...letter, message: { ...message, payload: excerpt(message.payload) } })),
  },
  context: { changedBy: "context.", read: contextReader(call) },
});

function contextReader(call) {
  const entries = new Map();
  let after = 0;
  return async () => {
    // A bounded number of pages, or a busy writer would keep this reading for ever.
    for (let pages = 0; pages < 110; pages++) {
      const { changes, cursor, reset } = await call("context.changes", { after });
      if (reset) entries.clear();
      for (const { key, value, version, changedBy, deleted } of changes) {
        if (deleted) entries.delete(key);
        else entries.set(key, { key, version, changedBy, text: excerpt(value, VALUE_CHARACTERS) });
      }
      after = cursor;
      if (!changes.length) break;
    }
    return [...entries.keys()].sort().map((key) => entries.get(key));
  };
}

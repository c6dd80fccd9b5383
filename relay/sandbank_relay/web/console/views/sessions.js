import { connect, explain, readAll } from "../data/relay.js";
import { h, redraw } from "../ui/dom.js";
import { count, date, matcher, plural } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, choice, heads, name, search } from "../ui/parts.js";

const MOST_SESSIONS = 10_000;
const REST_MS = 5000;
const FILTERS = {
  "with failures": ({ failedAgents, failedJobs }) => failedAgents + failedJobs > 0,
  open: ({ state }) => state === "open",
  interrupted: ({ state }) => state === "interrupted",
  closed: ({ state }) => state === "closed",
};

export class SessionsScreen {
  #sessions = null;
  #problem = "";
  #filter = { query: "", state: "" };
  #stopped = new AbortController();
  #list;

  constructor(token, open) {
    this.#list = new List({ label: "Sessions", identify: ({ id }) => id, open: ({ id }) => open(id) });
    this.#refresh(connect(token, null, this.#stopped.signal));
  }

  stop() {
    this.#stopped.abort();
  }

  async #refresh(call) {
    if (this.#stopped.signal.aborted) return;
    try {
      if (!document.hidden || !this.#sessions) {
        const all = await readAll(call, "ops.sessions", "sessions", MOST_SESSIONS, (row) => ({ ...row, id: row.sessionId }));
        this.#sessions = all.sort((a, b) => a.closed - b.closed || b.createdAt.localeCompare(a.createdAt));
      }
      this.#problem = "";
    } catch (error) {
      this.#problem = error.reason === "unauthorized" ? "Only the admin and viewer tokens list sessions." : explain(error);
    }
    redraw();
    setTimeout(() => this.#refresh(call), REST_MS + 5 * (this.#sessions?.length ?? 0));
  }

  view() {
    const matches = matcher(this.#filter.query);
    const shown = (this.#sessions ?? []).filter((each) => matches(each.id) && (FILTERS[this.#filter.state]?.(each) ?? true));
    return h("main.sessions", { key: "sessions" },
      h("div.toolbar", null, h("h1", null, "Sessions"), search(this.#filter, "Search sessions"),
        choice(this.#filter, "state", "All sessions", Object.keys(FILTERS))),
      this.#problem && h("p.problem", { role: "alert" }, this.#problem),
      heads("Session", "State", "Failed", "Agents", "Pending", "Dead", "Created", "Last used"),
      this.#list.view(shown, row, this.#sessions && "No sessions to show."));
  }
}

/** A session from before the relay counted failures has null for both. */
function failures(agents, jobs) {
  if (agents === null) return h("span.faint", { title: "This session is older than the count of failures" }, "?");
  return h("span.problem", null, [agents && plural(agents, "agent"), jobs && plural(jobs, "job")].filter(Boolean).join(", "));
}

const row = ({ id, state, closed, agents, departed, failedAgents, failedJobs, pending, dead, createdAt, lastSeen }) => [
  name(id),
  h("span", null, badge(state)),
  failures(failedAgents, failedJobs),
  h("span", null, count(agents + departed)),
  h("span", null, count(pending)),
  h("span", { class: dead && !closed ? "problem" : null }, count(dead)),
  h("span.faint", null, date(createdAt)),
  h("span.faint", null, date(lastSeen)),
];

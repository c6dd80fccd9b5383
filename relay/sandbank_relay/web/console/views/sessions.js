import { connect, explain, readAll } from "../data/relay.js";
import { h, redraw } from "../ui/dom.js";
import { count, date, matcher } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, heads, name, search } from "../ui/parts.js";

const MOST_SESSIONS = 10_000;
const REST_MS = 5000;

export class SessionsScreen {
  #sessions = null;
  #problem = "";
  #filter = { query: "" };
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
    return h("main.sessions", { key: "sessions" },
      h("div.toolbar", null, h("h1", null, "Sessions"), search(this.#filter, "Search sessions")),
      this.#problem && h("p.problem", { role: "alert" }, this.#problem),
      heads("Session", "State", "Agents", "Pending", "Dead", "Created", "Last used"),
      this.#list.view((this.#sessions ?? []).filter(({ id }) => matches(id)), row, this.#sessions && "No sessions."));
  }
}

const row = ({ id, closed, agents, pending, dead, createdAt, lastSeen }) => [
  name(id),
  h("span", null, badge(closed ? "closed" : "open")),
  h("span", null, count(agents)),
  h("span", null, count(pending)),
  h("span", { class: dead ? "problem" : null }, count(dead)),
  h("span.faint", null, date(createdAt)),
  h("span.faint", null, date(lastSeen)),
];

// Follows one session. Events say what happened, and the relay's other answers say how things stand.
// The loop rests between calls, which is what keeps watching cheap: under heavy traffic the console
// falls behind, and the agents do not.
import { MOST_AGENTS } from "./crew.js";
import { History } from "./history.js";
import { connect, explain, newKey, readAll, Refusal, sleep } from "./relay.js";
import { tables } from "./tables.js";

const PAGE = 1000;
const BACKLOG_PAGES = 110;
const EVENTS_REST_MS = 250;
const STATE_REST_MS = 1000;
const LONGEST_REST_MS = 5000;
const KEPT_ANSWERS = 300;
/** How much of what the details show is fetched ahead when a run ends. */
const AHEAD = { results: 100, jobs: 100, folders: 10 };
export const RUN_PARTS = ["log", "conversation", "diff"];

export class Watch {
  history = new History();
  /** loading, live, behind or reconnecting; at last closed, interrupted or refused. */
  status = "loading";
  problem = "";
  /** The latest answer of `session.overview`. */
  overview = {};
  mayList = false;
  /** The rows of each table, once read. */
  rows = {};
  #wanted = [];
  #id = newKey();
  #stopped = new AbortController();
  #connection;
  #closingToken = null;
  #tables = tables((...request) => this.call(...request));
  #stale = new Set();
  #kept = new Map();
  #cursor = 0;
  #backlog = BACKLOG_PAGES;
  /** The names of agents that have left since the last look, or null to read all who ever did. */
  #departed = null;
  /** An answer of `message.waiting`, until the events have caught up with it. */
  #waiting = null;
  #reading = Promise.resolve();
  #nextLook = 0;
  #changed;

  constructor(token, session, changed) {
    this.session = session;
    this.#connection = connect(token, session, this.#stopped.signal);
    this.#changed = changed;
    this.leave = () => connect(token, session)("session.overview", { watcher: this.#id, done: true }, { keepalive: true }).catch(() => {});
    addEventListener("pagehide", this.leave, { signal: this.#stopped.signal });
    this.call("ops.sessions", { after: "\u{10ffff}" }).then(() => (this.mayList = true), () => {});
    this.#follow();
  }

  /** Whether what the page shows is the present, and can still change. */
  get isLive() {
    return this.status === "live" || this.status === "behind";
  }

  get mayAct() {
    return Boolean(this.overview.mayChange) && !["closed", "interrupted", "refused"].includes(this.status);
  }

  stop() {
    this.leave();
    this.#stopped.abort();
  }

  /** Closing a session revokes its token, so this then switches to the closing token from the overview. */
  async call(method, params) {
    const connection = this.#connection;
    try {
      return await connection(method, params);
    } catch (error) {
      if (error.reason !== "unauthorized" || method === "ops.sessions") throw error;
      if (this.#closingToken) this.#connection = connect(this.#closingToken, this.session, this.#stopped.signal);
      this.#closingToken = null;
      if (connection === this.#connection) throw error;
      return this.#connection(method, params);
    }
  }

  /** Like `call`, but once the session has ended it gives the last answer if the relay has gone. */
  async read(method, params) {
    const key = JSON.stringify([method, params]);
    if (this.#kept.has(key)) return this.#kept.get(key);
    const isFinal = this.overview.state !== "open";
    const answer = await this.call(method, params);
    if (isFinal && this.#kept.size < KEPT_ANSWERS) this.#kept.set(key, answer);
    return answer;
  }

  /** Says which tables are on the screen, so that they are kept up to date. */
  want(names) {
    const isNew = names.some((name) => !this.#wanted.includes(name));
    this.#wanted = names;
    if (isNew && this.isLive) this.#look().catch(() => {}); // The loop reports any trouble.
  }

  /** Makes a call that changes the session, and then reads the new state. */
  async act(method, params) {
    try {
      return await this.call(method, params);
    } finally {
      for (const name of Object.keys(this.#tables)) this.#stale.add(name);
      await this.#look().catch(() => {});
    }
  }

  async #follow() {
    let wasOpen = false;
    while (!this.#stopped.signal.aborted) {
      let rest = STATE_REST_MS;
      try {
        if (performance.now() >= this.#nextLook) await this.#look();
        const { state } = this.overview;
        wasOpen ||= state === "open";
        const isFull = await this.#readEvents();
        if (state !== "open" && !isFull) {
          await this.#finish(wasOpen);
          if (await this.#isResumed()) continue;
          return;
        }
        this.#backlog = isFull ? this.#backlog - 1 : 0;
        const isLoading = this.#backlog > 0 || state !== "open";
        this.#become(isLoading ? "loading" : isFull ? "behind" : "live");
        rest = isLoading || !this.#nextLook ? 10 : EVENTS_REST_MS;
      } catch (error) {
        if (this.#stopped.signal.aborted) return;
        if (error instanceof Refusal) return this.#giveUp(error);
        this.#nextLook = 0;
        this.#become("reconnecting");
      }
      await sleep(rest);
    }
  }

  #become(status) {
    // While pages come full, drawing each would only slow the reading, and the machine.
    const isBusy = status === this.status && (status === "loading" || status === "behind");
    this.status = status;
    this.history.crew.insteadOfRunning = { reconnecting: "unknown", refused: "unknown", interrupted: "interrupted" }[status];
    if (!isBusy) this.#changed();
  }

  /** Reads one page of events, and returns whether more events are waiting. */
  async #readEvents() {
    const waiting = this.#waiting;
    const wait = this.status === "live" && !waiting ? Math.max(0, this.#nextLook - performance.now()) : 0;
    const page = await this.call("events.read", { after: this.#cursor, limit: PAGE, wait });
    // A page is also cut short by its size, so only an empty one or the clock proves the end.
    const isCaughtUp = !page.events.length || page.cursor >= this.overview.clock;
    this.#cursor = page.cursor;
    this.history.add(page, isCaughtUp && waiting);
    if (isCaughtUp && waiting === this.#waiting) this.#waiting = null;

    const kinds = [...new Set(page.events.map(({ kind }) => kind))];
    for (const [name, { changedBy }] of Object.entries(this.#tables)) {
      if (page.gap || kinds.some((kind) => changedBy.test(kind))) this.#stale.add(name);
    }
    if (page.gap) this.#departed = null;
    for (const { kind, agent } of page.events) if (kind === "agent.unregistered") this.#departed?.add(agent);
    if (kinds.includes("session.closed")) this.#nextLook = 0;
    return page.events.length === PAGE || (this.overview.state !== "open" && !isCaughtUp);
  }

  /** Reads the agents, the inboxes and the named tables, after any read that is in progress. */
  #look(names = ["questions", ...this.#wanted]) {
    this.#reading = this.#reading.catch(() => {}).then(async () => {
      const began = performance.now();
      const overview = await this.call("session.overview", { watcher: this.#id });
      this.#closingToken = overview.closingToken;
      await Promise.all([
        this.#readAgents(),
        this.call("message.waiting").then((waiting) => (this.#waiting = waiting)),
        ...[...new Set(names)].map((name) => this.#readTable(name)),
      ]);
      this.overview = overview;
      this.#nextLook = performance.now() + Math.min(LONGEST_REST_MS, STATE_REST_MS + 5 * (performance.now() - began));
      this.#changed();
    });
    return this.#reading;
  }

  async #readAgents() {
    const { crew } = this.history;
    const roster = await this.call("session.agents");
    const present = new Set(roster.agents.map(({ name }) => name));
    const names = this.#departed;
    for (const { name, isRegistered } of crew.all) if (isRegistered && !present.has(name)) names?.add(name);
    this.#departed = new Set();
    try {
      const departed = !names || names.size > PAGE
        ? await readAll((...request) => this.call(...request), "session.departed", "agents", MOST_AGENTS - present.size, (entry) => ({ ...entry, id: entry.name }))
        : names.size ? (await this.call("session.departed", { names: [...names] })).agents : [];
      crew.update(roster, departed);
    } catch (error) {
      this.#departed = null;
      throw error;
    }
  }

  async #readTable(name) {
    const { read, staleWhile } = this.#tables[name];
    if (!this.#stale.delete(name) && this.rows[name] && !staleWhile?.(this.rows[name])) return;
    this.rows[name] = await read().catch((error) => {
      this.#stale.add(name);
      throw error;
    });
  }

  /** Reads everything that the user may want to see later, because a run's own relay stops afterwards. */
  async #finish(wasOpen) {
    await this.#look(Object.keys(this.#tables));
    this.history.add({ events: [] }, this.#waiting);
    this.history.end();
    this.#become(this.overview.state);
    if (wasOpen) await this.#readAhead();
    await this.call("session.overview", { watcher: this.#id, done: true }).catch(() => {});
  }

  /** Waits until the session is open again, which happens if its run is resumed, or until the relay is gone. */
  async #isResumed() {
    try {
      do await sleep(LONGEST_REST_MS);
      while ((await this.call("session.overview")).state !== "open");
    } catch {
      return false;
    }
    this.#kept.clear();
    return true;
  }

  async #readAhead() {
    const hasFailed = (agent) => agent.entry.status === "failure";
    const agents = this.history.crew.all.sort((a, b) => hasFailed(b) - hasFailed(a));
    const jobs = this.rows.jobs.filter(({ state, attempt }) => state === "failure" || attempt > 1);
    const withFolder = this.overview.hasRunFolder ? agents.slice(0, AHEAD.folders) : [];
    await Promise.allSettled([
      ...agents.slice(0, AHEAD.results).map(({ name }) => this.read("sandbox.result", { name })),
      ...jobs.slice(0, AHEAD.jobs).map(({ id }) => this.read("job.get", { id })),
      ...RUN_PARTS.flatMap((part) => withFolder.map(({ name }) => this.read("run.read", { agent: name, part }))),
    ]);
  }

  #giveUp(error) {
    this.problem = error.reason === "unauthorized"
      ? "This token does not open this session. If the run has ended, open it with `sandbank console`, or sign in with the admin or the viewer token."
      : explain(error);
    this.#become("refused");
  }
}

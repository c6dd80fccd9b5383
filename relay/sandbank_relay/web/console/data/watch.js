// Follows one session. Every loop here rests between calls, which is what keeps watching cheap:
// under heavy traffic the console falls behind, and the agents do not.
import { History } from "./history.js";
import { connect, explain, Refusal } from "./relay.js";
import { tables } from "./tables.js";

const PAGE = 1000;
const BACKLOG_PAGES = 110;
const EVENTS_REST_MS = 250;
const STATE_REST_MS = 1000;
const LONGEST_REST_MS = 5000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Watch {
  history = new History();
  /** loading, live, behind, reconnecting or ended. */
  status = "loading";
  problem = "";
  mayAct = false;
  mayList = false;
  isClosed = false;
  /** The rows of each table, once read. */
  rows = {};
  /** The table on the screen. */
  wanted = null;
  #stopped = new AbortController();
  #stale = new Set();
  #wake = () => {};
  #tables;
  #changed;

  constructor(token, session, changed) {
    this.session = session;
    this.call = connect(token, session, this.#stopped.signal);
    this.#tables = tables(this.call);
    this.#changed = changed;
    this.#followEvents();
    this.#followState();
  }

  stop() {
    this.#stopped.abort();
  }

  want(table) {
    if (table !== this.wanted) this.#wake();
    this.wanted = table;
  }

  /** Changes something, and reads the state again at once. */
  async act(method, params) {
    await this.call(method, params);
    this.#stale.add("letters");
    this.#wake();
  }

  async #followEvents() {
    let after = 0;
    let backlog = BACKLOG_PAGES;
    while (!this.#stopped.signal.aborted) {
      let rest = STATE_REST_MS;
      try {
        if (!after) await this.#learnRights();
        const wait = this.status === "live" ? 20_000 : 0;
        const page = await this.call("events.read", { after, limit: PAGE, wait });
        after = page.cursor;
        this.#take(page);
        const isFull = page.events.length === PAGE;
        backlog = isFull ? backlog - 1 : 0;
        this.status = backlog > 0 ? "loading" : isFull ? "behind" : "live";
        rest = backlog > 0 ? 10 : EVENTS_REST_MS;
      } catch (error) {
        this.#failed(error);
      }
      // While pages come full, drawing each would only slow the reading, and the machine.
      if (this.status !== "loading" && this.status !== "behind") this.#changed();
      await sleep(rest);
    }
  }

  /** Requeueing no letters changes nothing, and is refused to whoever may only look. */
  async #learnRights() {
    this.mayList = await this.call("ops.sessions", { limit: 1 }).then(() => true, () => false);
    try {
      await this.call("message.requeue", { ids: [] });
      this.mayAct = true;
    } catch (error) {
      if (error.reason === "closed") this.isClosed = true;
      else if (error.reason !== "forbidden") throw error;
    }
  }

  #take(page) {
    this.history.add(page);
    const kinds = [...new Set(page.events.map(({ kind }) => kind))];
    for (const [name, { changedBy }] of Object.entries(this.#tables)) {
      if (page.gap || kinds.some((kind) => kind.startsWith(changedBy))) this.#stale.add(name);
    }
    if (kinds.includes("session.closed")) [this.isClosed, this.mayAct] = [true, false];
  }

  async #followState() {
    while (!this.#stopped.signal.aborted) {
      const woken = new Promise((resolve) => (this.#wake = resolve));
      const began = performance.now();
      try {
        if (!document.hidden) await this.#readState();
      } catch (error) {
        this.#failed(error);
      }
      this.#changed();
      const rest = Math.min(LONGEST_REST_MS, STATE_REST_MS + 5 * (performance.now() - began));
      await Promise.race([sleep(rest), woken]);
    }
  }

  async #readState() {
    this.history.crew.update(await this.call("session.agents"));
    // Renewing a lock and requeueing a letter leave no event of their own.
    if (this.wanted === "locks" || this.wanted === "letters") this.#stale.add(this.wanted);
    for (const name of new Set(["letters", this.wanted ?? "letters"])) {
      if (!this.#stale.delete(name) && this.rows[name]) continue;
      this.rows[name] = await this.#tables[name].read().catch((error) => {
        this.#stale.add(name);
        throw error;
      });
    }
  }

  #failed(error) {
    if (this.#stopped.signal.aborted) return;
    this.status = error instanceof Refusal ? "ended" : "reconnecting";
    if (this.status !== "ended") return;
    this.problem = error.reason === "unauthorized"
      ? "This token does not open this session, or no longer does. Once a run has ended, `sandbank console` opens it again; so do the admin and viewer tokens."
      : explain(error);
    this.mayAct = false;
    this.history.crew.update({ agents: [], cycles: [] }); // Or they would seem to run for ever.
    this.stop();
  }
}

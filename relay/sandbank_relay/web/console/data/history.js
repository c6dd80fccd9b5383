// Folds the session's events into rows: one for each message, tool call, or other thing done.
import { excerpt } from "../ui/format.js";
import { Crew, ORCHESTRATOR, TASK_REQUEST } from "./crew.js";

const MOST_ROWS = 120_000;
const MOST_BYTES = 96 * 2 ** 20;
const ROW_BYTES = 300;
const STEP_BYTES = 60;
const STEPS = { "message.delivered": "delivered", "message.acked": "acknowledged", "message.dead": "dead" };
const TELLING_ARGUMENTS = ["command", "file_path", "path", "pattern", "description", "query", "url"];

const GISTS = new Map([
  ["start", (data) => data?.description],
  ["complete", (data) => data?.error ?? data?.status],
  ["retry", (data) => data?.reason],
  ["todos", (data) => (Array.isArray(data?.todos) ? data.todos.map((todo) => excerpt(todo?.content)).join(" · ") : null)],
]);

export const isMail = (row) => row.kind === "message" || row.kind === "reply";
/** Filtering can leave gaps side by side, where one says enough. */
export const joinGaps = (rows) => rows.filter((row, index) => row.kind !== "gap" || rows[index - 1]?.kind !== "gap");

export class History {
  /** {seq, at, kind, agent, label, text, to?, state?, steps?}, oldest first. */
  rows = [];
  crew = new Crew();
  messages = new Map();
  /** The questions to the orchestrator that have no answer. */
  questions = new Set();
  /** Whether events were missed, so that sums are lower bounds. */
  hasGap = false;
  version = 0;
  #calls = new Map();
  #jobTitles = new Map();
  #bytes = 0;

  add({ events, gap }) {
    if (gap) this.#markGap(events[0]);
    for (const event of events) this.#fold(event, Date.parse(event.timestamp));
    if (this.rows.length > MOST_ROWS || this.#bytes > MOST_BYTES) this.#trim();
    if (gap || events.length) this.version++;
  }

  #markGap(next) {
    this.hasGap = true;
    const text = "Gap: the relay no longer has the events that belong here";
    this.#push({ seq: (next?.seq ?? this.version) - 0.5, kind: "gap", label: "", text });
  }

  #fold({ seq, kind, agent, data }, at) {
    const row = (kind, label, value, more) =>
      this.#push({ seq, at, kind, agent, label, text: excerpt(value), ...more });
    if (kind in STEPS) {
      for (const id of data.ids) this.#step(id, { at, what: STEPS[kind], agent, reason: data.reason });
    } else if (kind === "message.sent") {
      const { from, to, priority, ask } = data;
      const message = row("message", data.type, data.payload, { agent: from, to, priority, ask, state: "pending", steps: [] });
      this.messages.set(data.id, message);
      if (ask && to === ORCHESTRATOR && data.type !== TASK_REQUEST) this.questions.add(message);
      this.crew.did(message);
    } else if (kind === "message.replied") {
      const reply = row("reply", "reply", data.payload, { to: data.to, question: data.id });
      this.#step(data.id, { at, what: "answered", agent, reply });
    } else if (kind === "message.refused") {
      row("message", data.type, data.reason, { to: data.to, state: "refused", steps: [] });
    } else if (kind === "context.changed") {
      this.crew.did(row("context", data.key, data.value, { state: data.deleted ? "deleted" : null }));
    } else if (kind === "activity") {
      this.#activity(agent, data.type, data.data, row);
    } else {
      this.crew.note(kind, agent, data);
      if (kind === "agent.completed" || kind === "agent.restarted") this.#abandonCalls(agent);
      const made = row(kind.split(".")[0], kind, this.#subject(kind, data), { state: data.status ?? data.state });
      if (kind === "job.added") this.#jobTitles.set(String(seq), made.text);
      if (kind === "job.claimed") this.crew.did(made);
    }
  }

  #subject(kind, data) {
    if (kind.startsWith("job.")) return data.title ?? this.#jobTitles.get(data.id) ?? `job ${data.id}`;
    if (kind === "agent.registered") return data.parent && `under ${data.parent}`;
    return data.summary ?? data.name;
  }

  /** Agents choose these shapes, so no field can be relied on. */
  #activity(speaker, type, data, row) {
    const agent = (speaker === ORCHESTRATOR && excerpt(data?.subagent, 512)) || speaker;
    const key = `${agent}\n${excerpt(data?.call, 200)}`;
    const call = this.#calls.get(key);
    if (type === "usage") {
      this.crew.charge(agent, data);
    } else if (type === "tool-call") {
      const state = data?.call ? "running" : null;
      const made = row("tool", excerpt(data?.name, 100), gist(data?.args), { agent, state, key });
      if (state) this.#calls.set(key, made);
      this.crew.did(made);
    } else if (call && ["tool-result", "tool-decision", "tool-approval"].includes(type)) {
      const outcome = excerpt(data?.outcome, 20);
      if (type === "tool-approval") call.approval = outcome;
      if (type === "tool-result" || outcome === "refused") {
        if (call.state !== "refused") call.state = outcome;
        call.reason ||= excerpt(data?.reason, 200);
        call.ms = Number.isFinite(data?.duration_ms) ? data.duration_ms : null;
      }
      if (type === "tool-result") this.#calls.delete(key);
    } else if (type !== "done" || agent === speaker) { // A Task's "complete" repeats its "done".
      const text = data?.text ?? GISTS.get(type)?.(data) ?? data;
      this.crew.did(row("activity", type, text, { agent }));
    }
  }

  #abandonCalls(agent) {
    for (const call of this.#calls.values()) {
      if (call.agent === agent && call.state === "running") call.state = "unfinished";
    }
  }

  #step(id, step) {
    const message = this.messages.get(id);
    if (!message) return;
    message.steps.push(step);
    this.#bytes += STEP_BYTES;
    if (step.what === "answered" || step.what === "dead") this.questions.delete(message);
    if (message.state === "answered" || message.state === "dead") return;
    const isOwed = message.ask && (step.what === "delivered" || step.what === "acknowledged");
    message.state = isOwed ? "unanswered" : step.what;
  }

  #push(row) {
    this.rows.push(row);
    this.#bytes += size(row);
    return row;
  }

  #trim() {
    let dropped = 0;
    while (this.rows.length - dropped > 0.9 * MOST_ROWS || this.#bytes > 0.9 * MOST_BYTES) {
      const row = this.rows[dropped++];
      this.#bytes -= size(row);
      this.messages.delete(String(row.seq));
      this.#jobTitles.delete(String(row.seq));
      this.questions.delete(row);
      if (this.#calls.get(row.key) === row) this.#calls.delete(row.key);
    }
    this.rows = this.rows.slice(dropped);
    const marker = { seq: 0, kind: "gap", label: "", text: "Gap: this page has let go of older events" };
    this.rows.unshift(marker);
    this.#bytes += size(marker);
  }
}

/** A tool call's arguments in one line. */
function gist(args) {
  if (!args || typeof args !== "object") return args;
  const telling = TELLING_ARGUMENTS.map((name) => args[name]).find(Boolean);
  return telling ?? Object.entries(args).map(([name, value]) => `${name}=${excerpt(value)}`).join(" ");
}

const size = (row) =>
  ROW_BYTES + 2 * (row.text.length + row.label.length) + STEP_BYTES * (row.steps?.length ?? 0);

// Folds the session's events into rows: one for each message, tool call, or other thing done.
import { excerpt } from "../ui/format.js";
import { Crew, ORCHESTRATOR, senderOf } from "./crew.js";
import { Mail } from "./mail.js";

const MOST_ROWS = 120_000;
const MOST_BYTES = 96 * 2 ** 20;
const ROW_BYTES = 500;
const STEP_BYTES = 60;
const OUTPUT_CHARACTERS = 4000;
const STEPS = { "message.delivered": "delivered", "message.acked": "acknowledged", "message.dead": "dead" };
const TELLING_ARGUMENTS = ["command", "file_path", "path", "pattern", "description", "query", "url"];

const GISTS = new Map([
  ["start", (data) => data?.description],
  ["complete", (data) => data?.error ?? data?.status],
  ["network-refusal", (data) => `${excerpt(data?.host, 300)}:${excerpt(data?.port, 10)} ${excerpt(data?.reason)}`],
  ["retry", (data) => data?.reason],
  ["todos", (data) => (Array.isArray(data?.todos) ? data.todos.map((todo) => excerpt(todo?.content)).join(" · ") : null)],
]);

export const isMail = (row) => row.kind === "message" || row.kind === "reply";
/** Merges gaps that filtering has left next to each other. */
export const joinGaps = (rows) => rows.filter((row, index) => row.kind !== "gap" || rows[index - 1]?.kind !== "gap");

export class History {
  /** {seq, at, kind, agent, label, text, to?, state?, steps?}, oldest first. */
  rows = [];
  crew = new Crew();
  mail = new Mail();
  /** Whether events were missed, so that sums are lower bounds. */
  hasGap = false;
  version = 0;
  #calls = new Map();
  #jobTitles = new Map();
  #bytes = 0;

  /** Takes a page of `events.read`, and an answer of `message.waiting` that is not newer. */
  add({ events, gap }, waiting) {
    if (gap) this.#markGap(events[0]);
    for (const event of events) this.#fold(event, Date.parse(event.timestamp));
    if (this.rows.length > MOST_ROWS || this.#bytes > MOST_BYTES) this.#trim();
    if (waiting) this.mail.settle(waiting);
    if (this.mail.sumUp() || gap || events.length) this.version++;
  }

  /** No more events will come. */
  end() {
    this.#abandonCalls(() => true);
    this.version++;
  }

  #markGap(next) {
    this.hasGap = true;
    this.mail.noteGap();
    this.#abandonCalls(() => true, "unknown");
    const text = "Gap: the relay no longer has the events that belong here";
    this.#push({ seq: (next?.seq ?? this.version) - 0.5, kind: "gap", label: "", text });
  }

  #fold({ seq, kind, agent, data }, at) {
    const row = (kind, label, value, more) =>
      this.#push({ seq, at, kind, agent, label, text: excerpt(value), ...more });
    const step = (id, what, more) => {
      if (this.mail.step(id, { seq, at, what, agent, ...more })) this.#bytes += STEP_BYTES;
    };
    if (kind in STEPS) {
      for (const id of data.ids) step(id, STEPS[kind], { reason: data.reason, letter: data.id });
    } else if (kind === "message.sent") {
      const { to, priority, ask } = data;
      const message = row("message", data.type, data.payload, { agent: senderOf(data), to, priority, ask });
      this.mail.add(message);
      this.crew.did(message);
    } else if (kind === "message.replied") {
      const reply = row("reply", "reply", data.payload, { to: this.mail.get(data.id)?.agent ?? data.to, question: data.id });
      step(data.id, "answered", { isLate: data.late, reply });
    } else if (kind === "message.abandoned") {
      step(data.id, "abandoned", { agent: this.mail.get(data.id)?.agent });
    } else if (kind === "message.requeued") {
      step(data.id, "requeued", { agent: data.inbox, to: data.to, newId: String(seq - 1) });
    } else if (kind === "message.refused") {
      row("message", data.type, data.reason, { to: data.to, state: "refused" });
    } else if (kind === "context.changed") {
      this.crew.did(row("context", data.key, data.value, { state: data.deleted ? "deleted" : null }));
    } else if (kind === "activity") {
      this.#activity(seq, agent, data.type, data.data, row);
    } else {
      if (kind === "agent.registered") this.crew.register(agent, seq, data.parent);
      if (kind === "agent.completed" || kind === "agent.restarted") this.#abandonCalls((call) => call.agent === agent);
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
  #activity(seq, speaker, type, data, row) {
    const agent = (speaker === ORCHESTRATOR && excerpt(data?.subagent, 512)) || speaker;
    const key = `${agent}\n${excerpt(data?.call, 200)}`;
    const call = this.#calls.get(key);
    if (type === "usage" || type === "earlier-usage") {
      this.crew.charge(agent, seq, data, type === "earlier-usage");
    } else if (type === "tool-call") {
      const state = data?.call ? "running" : null;
      const made = row("tool", excerpt(data?.name, 100), gist(data?.args), { agent, state, key });
      if (state) this.#calls.set(key, made);
      this.crew.did(made);
    } else if (type === "check") {
      const outcome = { state: data?.passed === true ? "ok" : "failed", output: excerpt(data?.output, OUTPUT_CHARACTERS) };
      this.crew.did(row("tool", type, data?.command, { agent, ...outcome }));
    } else if (call && ["tool-result", "tool-decision", "tool-approval"].includes(type)) {
      const outcome = excerpt(data?.outcome, 20);
      if (type === "tool-approval") call.approval = outcome;
      if (type === "tool-result" || outcome === "refused") {
        if (call.state !== "refused") call.state = outcome;
        call.reason ||= excerpt(data?.reason);
        call.ms = Number.isFinite(data?.duration_ms) ? data.duration_ms : null;
      }
      if (type === "tool-result") {
        call.exitCode = Number.isInteger(data?.exit_code) ? data.exit_code : null;
        call.output = excerpt(data?.output, OUTPUT_CHARACTERS);
        this.#bytes += 2 * call.output.length;
        this.#calls.delete(key);
      }
    } else if (type !== "done" || agent === speaker) { // A Task's "complete" repeats its "done".
      const text = data?.text ?? GISTS.get(type)?.(data) ?? data;
      const made = row("activity", type, text, { agent });
      if (type === "prompt" || type === "start") this.crew.wasTold(made, text);
      else this.crew.did(made);
    }
  }

  #abandonCalls(fits, state = "unfinished") {
    for (const call of this.#calls.values()) {
      if (call.state === "running" && fits(call)) call.state = state;
    }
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
      this.mail.forget(row);
      this.#jobTitles.delete(String(row.seq));
      if (this.#calls.get(row.key) === row) this.#calls.delete(row.key);
    }
    this.rows = this.rows.slice(dropped);
    const marker = { seq: 0, kind: "gap", label: "", text: "Gap: this page has dropped older events to save memory" };
    this.rows.unshift(marker);
    this.#bytes += size(marker);
  }
}

/** A tool call's arguments in one line. */
export function gist(args) {
  if (!args || typeof args !== "object") return args;
  const telling = TELLING_ARGUMENTS.map((name) => args[name]).find(Boolean);
  return telling ?? Object.entries(args).map(([name, value]) => `${name}=${excerpt(value)}`).join(" ");
}

const size = (row) =>
  ROW_BYTES + 2 * (row.text.length + row.label.length + (row.output?.length ?? 0)) + STEP_BYTES * (row.steps?.length ?? 0);

// The agents. The relay says who they are and what state each is in. Events only add what an agent
// did: its prompt, its latest step and its usage.
import { excerpt } from "../ui/format.js";

export const ORCHESTRATOR = "orchestrator";
/** The type of a question that the supervisor answers itself, with a sub-agent's result. */
export const TASK_REQUEST = "sandbank.task";
export const SUPERVISOR_REQUESTS = [TASK_REQUEST, "sandbank.task.cancel", "sandbank.artifact"];
export const APPROVAL_REQUEST = "sandbank.approval";
export const ASK_REQUEST = "sandbank.ask";
export const MOST_AGENTS = 5000;
const PROMPT_CHARACTERS = 20_000;

/** Whether the supervisor sent this question on an agent's behalf. An agent cannot forge such a question. */
export const isOnBehalf = ({ from, type, payload }) =>
  from === ORCHESTRATOR && (type === APPROVAL_REQUEST || type === ASK_REQUEST) && typeof payload?.agent === "string";
export const senderOf = (message) => (isOnBehalf(message) ? message.payload.agent : message.from);

const noUsage = () => ({ input: 0, cached: 0, output: 0, cost: 0, isUnpriced: false });
const amount = (value) => (Number.isFinite(value) && value > 0 ? value : 0);

export class Crew {
  /** The usage of the whole session. */
  usage = noUsage();
  deadlocks = [];
  /** The state to show in place of "running" once the page cannot know that an agent runs, or null. */
  insteadOfRunning = null;
  #agents = new Map();

  /** The agents that the relay has listed, in order of registration. */
  get all() {
    return [...this.#agents.values()].filter((agent) => agent.entry).sort((a, b) => a.registered - b.registered);
  }

  find(name) {
    const agent = this.#agents.get(name);
    return agent?.entry && agent;
  }

  #get(name) {
    if (!this.#agents.has(name)) {
      if (this.#agents.size >= MOST_AGENTS) this.#forgetOne();
      this.#agents.set(name, { name, registered: 0, usage: noUsage() });
    }
    return this.#agents.get(name);
  }

  #forgetOne() {
    const all = [...this.#agents.values()];
    this.#agents.delete((all.find((agent) => !agent.isRegistered) ?? all[0]).name);
  }

  /** A name can be registered again, and the new agent inherits nothing from the old one. */
  register(name, seq, parent) {
    const agent = this.#get(name);
    if (seq > agent.registered) Object.assign(agent, { registered: seq, parent, usage: noUsage(), prompt: null, last: null });
    return agent;
  }

  /** The agent that has this name now, unless the event belongs to an earlier one. */
  #author(name, seq) {
    const agent = name !== ORCHESTRATOR && this.#get(name);
    return agent && seq >= agent.registered ? agent : null;
  }

  did(row) {
    const agent = this.#author(row.agent, row.seq);
    if (agent) agent.last = row;
  }

  wasTold(row, text) {
    const agent = this.#author(row.agent, row.seq);
    // A Task's "start" only has a description, which stands in until the prompt comes.
    if (agent && (row.label === "prompt" || !agent.prompt)) agent.prompt = { seq: row.seq, text: excerpt(text, PROMPT_CHARACTERS) };
  }

  /** Adds usage. The session's total already includes what a resumed agent used earlier. */
  charge(name, seq, data, isEarlier) {
    for (const usage of [!isEarlier && this.usage, this.#author(name, seq)?.usage].filter(Boolean)) {
      usage.input += amount(data?.input_tokens);
      usage.cached += amount(data?.cached_tokens);
      usage.output += amount(data?.output_tokens);
      usage.cost += amount(data?.cost);
      usage.isUnpriced ||= !Number.isFinite(data?.cost);
    }
  }

  /** Takes the answers of `session.agents` and `session.departed`. */
  update({ agents, deadlocks }, departed) {
    this.deadlocks = deadlocks;
    for (const entry of departed) this.#take({ pending: 0, waitingFor: [], ...entry }, false);
    for (const entry of agents) this.#take(entry, true);
  }

  #take(entry, isRegistered) {
    const agent = this.register(entry.name, entry.registered, entry.parent);
    const lastLine = excerpt(entry.summary?.trimEnd().split("\n").at(-1).trim(), 300);
    Object.assign(agent, { isRegistered, entry: { ...entry, summary: excerpt(entry.summary), lastLine } });
    agent.parent ??= entry.parent;
  }

  /** One word: how the agent ended, or else running, waiting, deadlocked or stalled. */
  stateOf({ entry }) {
    return entry.status ?? this.insteadOfRunning ?? entry.condition;
  }

  isRunning(agent) {
    return agent.entry.status === null && !this.insteadOfRunning;
  }

  /** What an agent waits for. The relay reports waits for mail and for jobs only as part of a stall. */
  waitsOf({ name, entry }) {
    const stalled = this.deadlocks.flatMap(({ waits }) => waits).filter(({ waiter }) => waiter === name);
    return entry.waitingFor.length ? entry.waitingFor : stalled;
  }

  /** Each agent after its parent, as {agent, depth}. */
  tree() {
    const { all } = this;
    const children = Map.groupBy(all, ({ parent }) => (this.find(parent) ? parent : null));
    const placed = new Map();
    const place = (agent, depth) => {
      if (placed.has(agent)) return;
      placed.set(agent, { agent, depth });
      for (const child of children.get(agent.name) ?? []) place(child, depth + 1);
    };
    // Names can be used again, so parents can form a circle that no root leads to.
    for (const agent of [...(children.get(null) ?? []), ...all]) place(agent, 0);
    return [...placed.values()];
  }
}

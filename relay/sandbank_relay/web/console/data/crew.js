// The agents, from two sources: the roster knows the present, and events know who has left.
import { excerpt } from "../ui/format.js";

export const ORCHESTRATOR = "orchestrator";
/** The type of a question that the supervisor answers itself, with a sub-agent's result. */
export const TASK_REQUEST = "sandbank.task";
const MOST_AGENTS = 5000;

const noUsage = () => ({ input: 0, output: 0, cost: 0, isUnpriced: false });
const amount = (value) => (Number.isFinite(value) && value > 0 ? value : 0);

export class Crew {
  agents = new Map();
  usage = noUsage();
  cycles = [];

  #get(name) {
    if (!this.agents.has(name)) {
      if (this.agents.size >= MOST_AGENTS) this.#forgetOne();
      this.agents.set(name, { name, usage: noUsage(), told: {} });
    }
    return this.agents.get(name);
  }

  #forgetOne() {
    const all = [...this.agents.values()];
    this.agents.delete((all.find((agent) => !agent.live) ?? all[0]).name);
  }

  note(kind, name, data) {
    if (kind === "agent.registered") {
      Object.assign(this.#get(name), { parent: data.parent, status: null, summary: "", last: null });
    } else if (kind === "agent.completed") {
      Object.assign(this.#get(name), { status: data.status, summary: excerpt(data.summary) });
    }
  }

  did(row) {
    if (row.agent === ORCHESTRATOR) return;
    const agent = this.#get(row.agent);
    if (row.kind === "activity" && ["prompt", "start"].includes(row.label)) agent.told[row.label] = row.text;
    else agent.last = row;
  }

  charge(name, data) {
    for (const usage of name === ORCHESTRATOR ? [this.usage] : [this.usage, this.#get(name).usage]) {
      usage.input += amount(data?.input_tokens);
      usage.output += amount(data?.output_tokens);
      usage.cost += amount(data?.cost);
      usage.isUnpriced ||= !Number.isFinite(data?.cost);
    }
  }

  update({ agents, cycles }) {
    // The relay also counts a question that nobody waits for.
    const waits = (name, other) => agents.find((agent) => agent.name === name).waitingFor.some((wait) => wait.agent === other);
    this.cycles = cycles.filter((cycle) => cycle.every((name, index) => waits(name, cycle[(index + 1) % cycle.length])));
    for (const agent of this.agents.values()) agent.live = null;
    for (const { name, parent, status, summary, ...live } of agents) {
      Object.assign(this.#get(name), { parent, live: { ...live, status, summary: excerpt(summary) } });
    }
  }

  /** One word: running, waiting, deadlocked, or how it ended. */
  stateOf({ name, live, status }) {
    if (live?.state !== "running") return live?.status ?? status ?? "gone";
    if (this.cycles.some((cycle) => cycle.includes(name))) return "deadlocked";
    return live.waitingFor.length ? "waiting" : "running";
  }

  /** Each agent after its parent, as {agent, depth}. */
  tree() {
    const all = [...this.agents.values()];
    const children = Map.groupBy(all, ({ parent }) => (this.agents.has(parent) ? parent : null));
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

export const isRunning = (agent) => agent?.live?.state === "running";

import { APPROVAL_REQUEST, ASK_REQUEST, TASK_REQUEST } from "../data/crew.js";
import { h } from "../ui/dom.js";
import { count, dollars, short } from "../ui/format.js";
import { List } from "../ui/list.js";
import { choice, name, tone } from "../ui/parts.js";

const STATES = ["running", "waiting", "success", "failure", "cancelled"];

export function agentsPane(screen, agentDetails) {
  const { crew } = screen.watch.history;
  const filter = { state: "" };
  const list = new List({
    label: "Agents",
    identify: ({ agent }) => agent.name,
    open: ({ agent }) => screen.open(agentDetails(screen, agent)),
  });

  function row({ agent, depth }) {
    const state = crew.stateOf(agent);
    const tokens = agent.usage.input + agent.usage.output;
    const indent = `--depth: ${Math.min(depth, 6)}`;
    const isStuck = state === "deadlocked" || state === "stalled";
    return [
      h("span.who", { style: indent }, h("span.dot", { class: `${tone(state)} ${crew.isRunning(agent) ? "" : "hollow"}` }), name(agent.name)),
      h("span.inbox", null, agent.entry.pending ? count(agent.entry.pending) : ""),
      h("span.faint", null, tokens ? short(tokens) : ""),
      h("span", null, tokens || agent.usage.cost ? cost(agent.usage) : ""),
      h("span.doing", { style: indent }, h("span.state", { class: tone(state) }, state), " ",
        h("bdi", null, isStuck && "waiting ", doing(crew, agent).slice(0, 200).replace(/^cancelled (?=by|from)/i, ""))),
    ];
  }

  function view() {
    const shown = crew.tree().filter(({ agent }) => !filter.state || crew.stateOf(agent) === filter.state);
    const titles = ["Inbox", "Tokens", "Cost"].map((title) => h("span", null, title));
    return h("div.agents", null,
      h("div.row.heads", null, h("span", null, choice(filter, "state", "All agents", STATES, "Show agents")), titles),
      list.view(shown, row, filter.state ? "No agent is in that state." : "No agents yet."));
  }
  return { view, filter };
}

/** A model without a known price makes the sum a lower bound. */
export function cost({ cost, isUnpriced }, hasGap = false) {
  return isUnpriced && !cost ? "$?" : `${isUnpriced || hasGap ? "≥ " : ""}${dollars(cost)}`;
}

export function waitsFor({ kind, agent, name }) {
  if (kind === "mail") return "for mail";
  if (name === APPROVAL_REQUEST) return "for your approval";
  if (name === ASK_REQUEST) return "for your answer";
  if (kind === "task") return `for its Task ${agent}`;
  if (kind === "job") return "for a job";
  if (kind === "lock") return `for ${agent} to unlock ${name}`;
  if (name === TASK_REQUEST) return "for a Task to end";
  return kind === "answer" ? `for ${agent} to answer ${name}` : `for ${agent} to complete`;
}

/** One line about an agent. The last line of a failure's summary is the one that names the error. */
export function doing(crew, agent) {
  const { entry, last } = agent;
  if (entry.status !== null) return entry.status === "failure" ? entry.lastLine : entry.summary;
  const waits = crew.isRunning(agent) ? crew.waitsOf(agent) : [];
  if (waits.length) return waits.slice(0, 3).map(waitsFor).join(", ");
  if (last?.kind === "message") return `sent ${last.label} to ${last.to ?? "everyone"}`;
  if (last?.kind === "context") return `changed ${last.label}`;
  if (last?.kind === "job") return `claimed ${last.text}`;
  return last ? `${last.label}: ${last.text}` : "";
}

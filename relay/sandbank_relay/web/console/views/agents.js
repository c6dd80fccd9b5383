import { isRunning, TASK_REQUEST } from "../data/crew.js";
import { h } from "../ui/dom.js";
import { count, dollars, short } from "../ui/format.js";
import { List } from "../ui/list.js";
import { heads, name, tone } from "../ui/parts.js";
import { agentDetails } from "./agent.js";

export function agentsPane(screen) {
  const { history } = screen.watch;
  const list = new List({
    label: "Agents",
    identify: ({ agent }) => agent.name,
    open: ({ agent }) => screen.open(agentDetails(screen, agent)),
  });

  function row({ agent, depth }) {
    const state = history.crew.stateOf(agent);
    const tokens = agent.usage.input + agent.usage.output;
    const indent = `--depth: ${Math.min(depth, 6)}`;
    return [
      h("span.who", { style: indent }, h("span.dot", { class: `${tone(state)} ${isRunning(agent) ? "" : "hollow"}` }), name(agent.name)),
      h("span.inbox", null, agent.live?.pending ? count(agent.live.pending) : ""),
      h("span.faint", null, tokens ? short(tokens) : ""),
      h("span", null, tokens || agent.usage.cost ? cost(agent.usage) : ""),
      h("span.doing", { style: indent }, h("span.state", { class: tone(state) }, state), " ", h("bdi", null, state === "deadlocked" && "waiting ", doing(agent).slice(0, 200).replace(/^cancelled (?=by|from)/i, ""))),
    ];
  }

  const view = () =>
    h("div.agents", null, heads("Agent", "Inbox", "Tokens", "Cost"), list.view(history.crew.tree(), row, "No agents yet."));
  return { view };
}

/** A model without a known price makes the sum a lower bound. */
export function cost({ cost, isUnpriced }, hasGap = false) {
  return isUnpriced && !cost ? "$?" : `${isUnpriced || hasGap ? "≥ " : ""}${dollars(cost)}`;
}

export function waitsFor({ kind, agent, name }) {
  if (kind === "lock") return `for ${agent} to unlock ${name}`;
  if (name === TASK_REQUEST) return "for a Task to end";
  return kind === "answer" ? `for ${agent} to answer ${name}` : `for ${agent} to complete`;
}

export function doing(agent) {
  const { live, last } = agent;
  if (!isRunning(agent)) return live?.summary || agent.summary || "";
  if (live.waitingFor.length) return live.waitingFor.slice(0, 3).map(waitsFor).join(", ");
  if (last?.kind === "message") return `sent ${last.label} to ${last.to ?? "everyone"}`;
  if (last?.kind === "context") return `changed ${last.label}`;
  if (last?.kind === "job") return `claimed ${last.text}`;
  return last ? `${last.label}: ${last.text}` : "";
}

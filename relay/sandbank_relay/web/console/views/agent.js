// One agent: what it does, what it was told, and the ways to intervene.
import { isRunning } from "../data/crew.js";
import { isMail } from "../data/history.js";
import { h } from "../ui/dom.js";
import { count, date } from "../ui/format.js";
import { badge, code, facts, name, remembering, section } from "../ui/parts.js";
import { action, composer } from "./actions.js";
import { rowDetails } from "./activity.js";
import { cost, doing } from "./agents.js";

const RECENT = 6;

export function agentDetails(screen, agent) {
  const { watch } = screen;
  const { history } = watch;
  const steer = composer("Steer", "It reads this before its other mail", (payload) =>
    watch.act("message.send", { to: agent.name, type: "steer", priority: "steer", strict: true, payload }));
  const cancel = action("Cancel agent", "Really cancel it", () =>
    watch.act("sandbox.complete", { name: agent.name, status: "cancelled", summary: "Cancelled from the console" }));
  const latest = (fits) => history.rows.filter(fits).slice(-RECENT).reverse();
  const recent = remembering(() => ({
    mail: latest((row) => isMail(row) && row.state !== "refused" && (row.to ? row.to === agent.name : row.agent !== agent.name)),
    tools: latest((row) => row.kind === "tool" && row.agent === agent.name),
  }));

  const entry = (row, ...lead) =>
    h("button.entry", { onclick: () => screen.open(rowDetails(screen, row)) },
      h("span", null, lead, h("b", null, name(row.label))), row.state ? badge(row.state) : h("span"), code(row.text));
  const showAll = (label, tab, kind) =>
    h("button.link", {
      onclick() {
        Object.assign(screen.filter, { agent: agent.name, query: "", state: "", kind });
        screen.showTab(tab);
        screen.close();
      },
    }, label);

  function view() {
    const { live, usage, told } = agent;
    const { mail, tools } = recent(history.version);
    const task = told.prompt ?? told.start;
    return [
      facts({
        State: badge(history.crew.stateOf(agent)),
        [!isRunning(agent) ? "Summary" : live.waitingFor.length ? "Waits" : "Doing"]: doing(agent),
        Parent: agent.parent,
        Inbox: live && `${count(live.pending)} pending`,
        Seen: live && (live.online ? "connected now" : live.lastSeen && date(live.lastSeen)),
        Tokens: usage.input + usage.output && `${count(usage.input)} in, ${count(usage.output)} out`,
        Cost: usage.input + usage.output + usage.cost && cost(usage, history.hasGap),
      }),
      watch.mayAct && isRunning(agent) && section("Intervene", steer(cancel())),
      section("What it was told", task && h("pre", null, task),
        mail.map((row) => entry(row, name(row.agent), " · ")), showAll("All its messages", "Messages", "")),
      tools.length > 0 && section("Latest tool calls", tools.map((row) => entry(row)), showAll("All its tool calls", "Activity", "tool")),
    ];
  }
  return { title: agent.name, view };
}

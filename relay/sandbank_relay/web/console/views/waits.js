// Who waits for whom, and who holds which lock.
import { h } from "../ui/dom.js";
import { List } from "../ui/list.js";
import { badge, heads, name, time } from "../ui/parts.js";
import { agentDetails } from "./agent.js";
import { waitsFor } from "./agents.js";

export const circle = (names) => [names.map((each) => [name(each), " → "]), name(names[0])];

export function waitsTab(screen) {
  const { crew } = screen.watch.history;
  const open = (agent) => agent && screen.open(agentDetails(screen, agent));
  const waitList = new List({ label: "Waits", identify: ({ id }) => id, open: ({ agent }) => open(agent) });
  const lockList = new List({ label: "Locks", identify: (lock) => lock.name, open: ({ holder }) => open(crew.agents.get(holder)) });

  function view() {
    const waits = [...crew.agents.values()].flatMap((agent) =>
      (agent.live?.waitingFor ?? []).map((wait, index) => ({ agent, wait, id: `${index} ${agent.name}` })));
    const waitRow = ({ agent, wait }) =>
      [h("b", null, name(agent.name)), h("bdi", null, waitsFor(wait)), h("span", null, badge(crew.stateOf(agent)))];
    const lockRow = (lock) =>
      [h("b", null, name(lock.name)), name(lock.holder), h("span.time", null, lock.fence), time(lock.expiresAt)];
    return [
      h("div.circles", null, crew.cycles.map((cycle) => h("p.problem", null, h("b", null, "Each waits for the next: "), circle(cycle)))),
      h("div.table.waits", null, heads("Agent", "Waits", "State"), waitList.view(waits, waitRow, "Nobody is waiting.")),
      h("div.table.locks", null, heads("Lock", "Holder", "Fence", "Expires"), lockList.view(screen.watch.rows.locks ?? [], lockRow, "No locks are held.")),
    ];
  }
  return { title: "Waits and locks", table: "locks", view };
}

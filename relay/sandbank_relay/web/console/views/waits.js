// Who waits for whom, and who holds which lock.
import { h } from "../ui/dom.js";
import { List } from "../ui/list.js";
import { badge, heads, name, time } from "../ui/parts.js";
import { agentDetails } from "./agent.js";
import { waitsFor } from "./agents.js";

/** One of the relay's `deadlocks` in a line. */
export function deadlock({ kind, waits }) {
  if (kind === "stall") return [h("b", null, "Stalled "), waits.map((wait) => `${wait.waiter} waits ${waitsFor(wait)}`).join(", ")];
  return [h("b", null, "Circle of waits "), waits.map(({ waiter }) => [name(waiter), " → "]), name(waits[0].waiter)];
}

export function waitsTab(screen) {
  const { watch } = screen;
  const { crew } = watch.history;
  const open = (agent) => agent && screen.open(agentDetails(screen, agent));
  const waitList = new List({ label: "Waits", identify: ({ id }) => id, open: ({ agent }) => open(agent) });
  const lockList = new List({ label: "Locks", identify: (lock) => lock.name, open: ({ holder }) => open(crew.find(holder)) });

  function view() {
    const waits = crew.all.filter((agent) => crew.isRunning(agent)).flatMap((agent) =>
      crew.waitsOf(agent).map((wait, index) => ({ agent, wait, id: `${index} ${agent.name}` })));
    const waitRow = ({ agent, wait }) =>
      [h("b", null, name(agent.name)), h("bdi", null, waitsFor(wait)), h("span", null, badge(crew.stateOf(agent)))];
    const lockRow = (lock) =>
      [h("b", null, name(lock.name)), name(lock.holder), h("span.time", null, lock.fence), time(lock.expiresAt)];
    return [
      h("div.circles", null, watch.isLive && crew.deadlocks.map((each) => h("p.problem", null, deadlock(each)))),
      h("div.table.waits", null, heads("Agent", "Waits", "State"), waitList.view(waits, waitRow, "Nobody is waiting.")),
      h("div.table.locks", null, heads("Lock", "Holder", "Fence", "Expires"),
        lockList.view(watch.rows.locks ?? [], lockRow, screen.emptyText(watch.rows.locks, "No locks are held."))),
    ];
  }
  return { title: "Waits and locks", table: "locks", view };
}

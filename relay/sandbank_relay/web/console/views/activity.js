// Everything but mail, in order: tool calls, what models said, and changes of state.
import { ORCHESTRATOR } from "../data/crew.js";
import { isMail, joinGaps } from "../data/history.js";
import { h } from "../ui/dom.js";
import { date, duration, matcher, plural } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, choice, code, facts, gap, heads, name, remembering, search, section, time, tone } from "../ui/parts.js";
import { eventData, wholeValue } from "./actions.js";
import { messageDetails } from "./message.js";

export function activityTab(screen) {
  const { watch: { history }, filter } = screen;
  const list = new List({
    label: "Activity",
    live: true,
    identify: ({ seq }) => seq,
    open: (row) => row.kind !== "gap" && screen.open(rowDetails(screen, row)),
  });
  const select = remembering((_, query, agent, kind) => {
    const matches = matcher(query);
    return joinGaps(history.rows.filter((row) => row.kind === "gap" ||
      (!isMail(row) && (!agent || row.agent === agent) && (!kind || row.kind === kind) && matches(row.text, row.label, row.agent))));
  });
  const row = (item) => item.kind === "gap" ? gap(item) : [
    time(item.at),
    name(item.agent),
    h("span.says", null, h(item.kind === "tool" ? "b" : "span.faint", null, item.kind === "context" && "context ", name(item.label)), code(item.text)),
    h("span.time", null, item.ms != null && duration(item.ms)),
    h("span.state", { class: tone(item.state) }, item.state),
  ];

  function view() {
    const rows = select(history.version, filter.query, filter.agent, filter.kind);
    return [
      h("div.toolbar", null,
        search(filter, "Search activity"),
        choice(filter, "agent", "All agents", [ORCHESTRATOR, ...history.crew.agents.keys()]),
        choice(filter, "kind", "Any kind", ["tool", "activity", "agent", "context", "lock", "job"]),
        h("span.faint", null, plural(rows.length, "row"))),
      h("div.table.activity", null, heads("Time", "Agent", "What", "Took", "Outcome"), list.view(rows, row, "No activity to show.")),
    ];
  }
  return { title: "Activity", view };
}

export function rowDetails(screen, row) {
  if (isMail(row)) return messageDetails(screen, row);
  const data = wholeValue(row.text, async () => {
    const whole = await eventData(screen.watch, row.seq);
    if (row.kind === "tool") return whole?.data?.args;
    return row.kind === "activity" ? whole?.data?.text ?? whole?.data : whole;
  });
  const view = () => [
    facts({
      Agent: name(row.agent),
      Time: date(row.at),
      Outcome: row.state && badge(row.state),
      Approval: row.approval && badge(row.approval),
      Reason: row.reason,
      Took: row.ms != null && duration(row.ms),
    }),
    section(row.kind === "tool" ? "Arguments" : "Data", data()),
  ];
  return { title: row.label, view };
}

// Everything but mail, in order: tool calls, what models said, and changes of state.
import { ORCHESTRATOR } from "../data/crew.js";
import { isMail, joinGaps } from "../data/history.js";
import { DeepSearch } from "../data/search.js";
import { h, redraw } from "../ui/dom.js";
import { date, duration, isCut, matcher, plural } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, blockAtEnd, caveat, choice, code, facts, gap, heads, name, remembering, search, section, time, tone } from "../ui/parts.js";
import { messageDetails } from "./message.js";
import { eventData, wholeValue } from "./values.js";

export function activityTab(screen) {
  const { watch: { history }, filter } = screen;
  const deep = new DeepSearch(screen.watch, ["events"], redraw);
  const list = new List({
    label: "Activity",
    live: true,
    identify: ({ seq }) => seq,
    open: (row) => row.kind !== "gap" && screen.open(rowDetails(screen, row)),
  });
  const select = remembering((_, query, agent, kind, found) => {
    const matches = matcher(query);
    const fits = (row) => matches(row.text, row.label, row.agent, row.output, row.reason) || found.has(String(row.seq));
    return joinGaps(history.rows.filter((row) => row.kind === "gap" ||
      (!isMail(row) && (!agent || row.agent === agent) && (!kind || row.kind === kind) && fits(row))));
  });
  const row = (item) => item.kind === "gap" ? gap(item) : [
    time(item.at),
    name(item.agent),
    h("span.says", null, h(item.kind === "tool" ? "b" : "span.faint", null, item.kind === "context" && "context ", name(item.label)), code(item.text)),
    h("span.time", null, item.ms != null && duration(item.ms)),
    outcomeOf(item, "span.state"),
  ];

  function view() {
    // Rows for tool calls and for agents omit some of their data, so the relay must search those too.
    deep.update(filter.query, history.version, history.rows, (row) => !isMail(row) && (["tool", "agent"].includes(row.kind) || isCut(row.text)));
    const rows = select(history.version, filter.query, filter.agent, filter.kind, deep.ids);
    return [
      h("div.toolbar", null,
        search(filter, "Search activity"),
        choice(filter, "agent", "All agents", [ORCHESTRATOR, ...history.crew.all.map((agent) => agent.name)]),
        choice(filter, "kind", "Any kind", ["tool", "activity", "agent", "context", "lock", "job"]),
        h("span.faint", null, plural(rows.length, "row")),
        caveat(deep)),
      h("div.table.activity", null, heads("Time", "Agent", "What", "Took", "Outcome"), list.view(rows, row, "No activity to show.")),
    ];
  }
  return { title: "Activity", view };
}

export const outcomeOf = ({ state, exitCode }, look) =>
  h(state ? look : "span", { class: tone(state) }, state, Boolean(exitCode) && `, exit ${exitCode}`);

export function rowDetails(screen, row) {
  if (isMail(row)) return messageDetails(screen, row);
  const data = wholeValue(async () => {
    const whole = await eventData(screen.watch, row.seq);
    if (row.kind === "tool") return whole?.data?.args;
    return row.kind === "activity" ? whole?.data?.text ?? whole?.data : whole;
  });
  const view = () => [
    facts({
      Agent: name(row.agent),
      Time: date(row.at),
      Outcome: row.state && outcomeOf(row, "span.badge"),
      Approval: row.approval && badge(row.approval),
      Reason: row.reason,
      Took: row.ms != null && duration(row.ms),
    }),
    section(row.kind === "tool" ? "Arguments" : "Data", data(row.text)),
    row.output && section("The end of its output", blockAtEnd(row.output)),
  ];
  return { title: row.label, view };
}

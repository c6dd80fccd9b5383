// The sequence diagram: a lane for each agent, and a row for each message.
import { ORCHESTRATOR } from "../data/crew.js";
import { isMail, joinGaps } from "../data/history.js";
import { DeepSearch } from "../data/search.js";
import { h, redraw } from "../ui/dom.js";
import { isCut, matcher, plural } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, caveat, choice, code, gap, name, remembering, route, search, time, tone } from "../ui/parts.js";
import { messageDetails, stateOf } from "./message.js";

const MOST_LANES = 32;
const STATES = ["pending", "delivered", "acknowledged", "unanswered", "answered", "answered late", "abandoned", "dead", "requeued", "refused"];

export function messagesTab(screen) {
  const { watch: { history }, filter } = screen;
  const deep = new DeepSearch(screen.watch, ["events"], redraw);
  const list = new List({
    label: "Messages",
    live: true,
    identify: ({ seq }) => seq,
    open: (row) => row.kind !== "gap" && screen.open(messageDetails(screen, row)),
  });

  const select = remembering((_, query, agent, state, found) => {
    const matches = matcher(query);
    const id = Number(query.trim().replace(/^#/, ""));
    const involved = new Set();
    let total = 0;
    const rows = history.rows.filter((row) => {
      if (!isMail(row)) return row.kind === "gap";
      if (agent && row.agent !== agent && row.to !== agent && !row.copies?.has(agent)) return false;
      if (state && row.state !== state) return false;
      if (query && row.seq !== id && !matches(row.text, row.label, row.agent, row.to) && !found.has(String(row.seq))) return false;
      involved.add(row.agent).add(row.to);
      return ++total;
    });
    const known = [ORCHESTRATOR, ...history.crew.tree().map(({ agent }) => agent.name)];
    const names = [...new Set([...known, ...involved])].filter((each) => each && involved.has(each));
    return { rows: joinGaps(rows), total, names };
  });

  function view() {
    deep.update(filter.query, history.version, history.rows, (row) => isMail(row) && isCut(row.text));
    const { rows, total, names } = select(history.version, filter.query, filter.agent, filter.state, deep.ids);
    const lanes = names.length > MOST_LANES ? [...names.slice(0, MOST_LANES - 1), `${names.length - MOST_LANES + 1} others`] : names;
    const lane = (agent) => (lanes.includes(agent) ? lanes.indexOf(agent) : lanes.length - 1);
    const row = (item) => item.kind === "gap" ? gap(item) : [
      time(item.at),
      h("span.lanes", { "aria-hidden": true }, arrows(item, lane(item.agent), item.to && lane(item.to), lanes.length)),
      h("span.says", null, route(item.agent, item.to), h("b", null, name(item.label)), item.priority === "steer" && item.label !== "steer" && badge("steer"), code(item.text)),
      stateOf(item, "span.state", stateTone),
    ];
    return [
      h("div.toolbar", null,
        search(filter, "Search messages"),
        choice(filter, "agent", "All agents", [ORCHESTRATOR, ...history.crew.all.map((agent) => agent.name)]),
        choice(filter, "state", "Any state", STATES),
        h("span.faint", null, plural(total, "message")),
        caveat(deep)),
      h("div.diagram", { style: `--lanes: ${lanes.length || 1}` },
        h("div.row.heads", { "aria-hidden": true }, h("span.time"), h("span.lanes", null, lanes.map((each) => h("span", null, name(each))))),
        list.view(rows, row, deep.caveat ? "No message matches in the text that was searched." : filter.query || filter.agent || filter.state ? "No message matches these filters." : "No messages yet.")),
    ];
  }
  return { title: "Messages", view };
}

/** Messages that were handled are shown in grey, so that the others stand out. */
const stateTone = (state) => (tone(state) === "good" ? "plain" : tone(state));

/** A broadcast points both ways, to the ends of the diagram. */
function arrows({ kind, state }, from, to, lanes) {
  const look = `${kind} ${stateTone(state)}`;
  const ends = to === null ? [0, lanes - 1].filter((end) => end !== from) : [to];
  return [
    ends.map((end) => h("span.arrow", {
      class: `${look} ${end < from ? "left" : "right"}`,
      style: `--at: ${Math.min(from, end)}; --span: ${Math.abs(from - end)}`,
    })),
    h("span.origin", { class: look, style: `--at: ${from}` }),
  ];
}

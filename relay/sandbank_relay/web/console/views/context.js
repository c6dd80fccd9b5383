import { h } from "../ui/dom.js";
import { matcher, plural } from "../ui/format.js";
import { List } from "../ui/list.js";
import { code, heads, name, remembering, search, section, time } from "../ui/parts.js";
import { wholeValue } from "./actions.js";
import { rowDetails } from "./activity.js";

const MOST_CHANGES = 50;

export function contextTab(screen) {
  const filter = { query: "" };
  const list = new List({ label: "Context", identify: ({ key }) => key, open: ({ key }) => screen.open(keyDetails(screen, key)) });
  const select = remembering((entries = [], query) => {
    const matches = matcher(query);
    return entries.filter(({ key, text, changedBy }) => matches(key, text, changedBy));
  });
  const row = ({ key, text, changedBy, version }) => [h("b", null, name(key)), code(text), name(changedBy), h("span.time", null, version)];

  function view() {
    const entries = select(screen.watch.rows.context, filter.query);
    return [
      h("div.toolbar", null, search(filter, "Search context"), h("span.faint", null, plural(entries.length, "key"))),
      h("div.table.context", null, heads("Key", "Value", "Changed by", "Version"),
        list.view(entries, row, screen.watch.rows.context ? "No keys to show." : "Loading…")),
    ];
  }
  return { title: "Context", table: "context", view };
}

function keyDetails(screen, key) {
  const { watch } = screen;
  const changes = remembering(() => watch.history.rows.filter((row) => row.kind === "context" && row.label === key).slice(-MOST_CHANGES).reverse());
  const value = remembering((last) => wholeValue(last?.text, async () => (await watch.call("context.get", { key })).value));
  const change = (row) =>
    h("button.entry", { onclick: () => screen.open(rowDetails(screen, row)) },
      h("b", null, name(row.agent)), time(row.at), code(row.state ?? row.text));

  function view() {
    const rows = changes(watch.history.version);
    return [section("Value", value(rows[0])()), section("Latest changes", rows.map(change))];
  }
  return { title: key, view };
}

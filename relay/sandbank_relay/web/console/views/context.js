import { DeepSearch } from "../data/search.js";
import { h, redraw } from "../ui/dom.js";
import { count, matcher, plural } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, caveat, code, facts, heads, name, remembering, search, section, time } from "../ui/parts.js";
import { rowDetails } from "./activity.js";
import { wholeValue } from "./values.js";

const MOST_CHANGES = 50;

export function contextTab(screen) {
  const { watch } = screen;
  const filter = { query: "" };
  const deep = new DeepSearch(watch, ["context"], redraw);
  const list = new List({ label: "Context", identify: ({ key }) => key, open: (entry) => screen.open(keyDetails(screen, entry)) });
  const select = remembering((all = [], query, found) => {
    const matches = matcher(query);
    const entries = all.filter(({ key, text, changedBy }) => matches(key, text, changedBy) || found.has(key));
    return { entries, deleted: entries.filter((entry) => entry.deleted).length };
  });
  const row = ({ key, text, changedBy, version, deleted }) =>
    [h(deleted ? "span.faint" : "b", null, name(key)), deleted ? h("span", null, badge("deleted")) : code(text), name(changedBy), h("span.time", null, version)];

  function view() {
    const all = watch.rows.context;
    deep.update(filter.query, all, all ?? []);
    const { entries, deleted } = select(all, filter.query, deep.ids);
    return [
      h("div.toolbar", null, search(filter, "Search context"),
        h("span.faint", null, plural(entries.length - deleted, "key"), deleted > 0 && `, and ${count(deleted)} deleted`), caveat(deep)),
      h("div.table.context", null, heads("Key", "Value", "Changed by", "Version"), list.view(entries, row, screen.emptyText(all, "No keys to show."))),
    ];
  }
  return { title: "Context", table: "context", view };
}

function keyDetails(screen, opened) {
  const { watch } = screen;
  const { key } = opened;
  const changes = remembering(() => watch.history.rows.filter((row) => row.kind === "context" && row.label === key).slice(-MOST_CHANGES).reverse());
  const current = remembering((entries) => entries.find((entry) => entry.key === key) ?? { ...opened, deleted: true });
  const value = wholeValue(async () => (await watch.call("context.get", { key })).value);
  const change = (row) =>
    h("button.entry", { onclick: () => screen.open(rowDetails(screen, row), { stack: true }) },
      h("b", null, name(row.agent)), time(row.at), code(row.state ?? row.text));

  function view() {
    const { text, version, changedBy, deleted } = current(watch.rows.context);
    return [
      facts({ State: deleted && badge("deleted"), By: name(changedBy), Version: version }),
      !deleted && section("Value", value(text, version)),
      section("Latest changes", changes(watch.history.version).map(change)),
    ];
  }
  return { title: key, table: "context", view };
}

import { isRunning, ORCHESTRATOR } from "../data/crew.js";
import { MOST_LETTERS } from "../data/tables.js";
import { h } from "../ui/dom.js";
import { matcher, plural } from "../ui/format.js";
import { List } from "../ui/list.js";
import { choice, code, facts, heads, name, route, search, section, time } from "../ui/parts.js";
import { action } from "./actions.js";
import { messageDetails } from "./message.js";

export const REASONS = { attempts: "never acknowledged", expired: "expired", recipient_gone: "its recipient left" };

export function lettersTab(screen) {
  const { watch } = screen;
  const filter = { query: "" };
  const list = new List({ label: "Dead letters", identify: ({ id }) => id, open: (letter) => screen.open(letterDetails(screen, letter)) });
  const shown = () => {
    const matches = matcher(filter.query);
    return (watch.rows.letters ?? []).filter(({ inbox, message }) => matches(inbox, message.from, message.type, message.payload));
  };
  const requeueAll = action("Requeue all shown", "Really requeue them", () => watch.act("message.requeue", { ids: shown().map(({ id }) => id) }));
  const row = ({ inbox, reason, message }) => [
    time(message.timestamp),
    h("span.says", null, route(message.from, inbox), h("b", null, name(message.type)), code(message.payload)),
    h("span.problem", null, REASONS[reason] ?? reason),
  ];

  function view() {
    const letters = shown();
    return [
      h("div.toolbar", null, search(filter, "Search dead letters"),
        h("span.faint", null, plural(letters.length, "letter"), watch.rows.letters?.length === MOST_LETTERS && ", of the oldest only"),
        watch.mayAct && letters.length > 0 && requeueAll()),
      h("div.table.letters", null, heads("Sent", "Message", "Reason"), list.view(letters, row, "No dead letters.")),
    ];
  }
  return { title: "Dead letters", table: "letters", view };
}

/** A letter can outlive the events that tell its life. */
function letterDetails(screen, { id, inbox, reason, message }) {
  const { watch } = screen;
  const known = watch.history.messages.get(message.id);
  if (known) return messageDetails(screen, known);
  const letters = () => watch.rows.letters.filter((letter) => letter.id === id);
  const requeue = requeueing(watch, letters);
  const view = () => [
    facts({ Route: route(message.from, inbox), Reason: REASONS[reason] ?? reason, Id: message.id }),
    section("Payload", h("pre", null, message.payload)),
    letters().length > 0 && requeue(),
  ];
  return { title: message.type, view };
}

export function requeueing(watch, letters) {
  const target = { to: "" };
  const requeue = action("Requeue", null, () => watch.act("message.requeue", { ids: letters().map(({ id }) => id), to: target.to || null }));
  return () => {
    const running = [...watch.history.crew.agents.values()].filter(isRunning).map((agent) => agent.name);
    return watch.mayAct && section("Send it again",
      h("div.buttons", null, choice(target, "to", "To the same inbox", [ORCHESTRATOR, ...running], "Recipient"), requeue()));
  };
}

import { ORCHESTRATOR } from "../data/crew.js";
import { DeepSearch } from "../data/search.js";
import { MOST_LETTERS } from "../data/tables.js";
import { h, redraw } from "../ui/dom.js";
import { count, date, isCut, matcher, plural } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, caveat, choice, code, facts, heads, name, route, search, section, time } from "../ui/parts.js";
import { action, Shortfall } from "./actions.js";
import { wholeValue } from "./values.js";

export const REASONS = { attempts: "never acknowledged", expired: "expired", recipient_gone: "its recipient left" };

/** `messageDetails` shows a letter's original message, with the history of all its copies. */
export function lettersTab(screen, messageDetails) {
  const { watch } = screen;
  const filter = { query: "" };
  const deep = new DeepSearch(watch, ["letters"], redraw);
  const list = new List({ label: "Dead letters", identify: ({ id }) => id, open: (letter) => screen.open(letterDetails(screen, letter, messageDetails)) });
  const shown = () => {
    const matches = matcher(filter.query);
    return (watch.rows.letters ?? []).filter(({ id, inbox, message }) => matches(inbox, message.from, message.type, message.payload) || deep.ids.has(id));
  };
  const target = { to: "" };
  const requeueAll = action(screen, "Requeue all shown", "Really requeue them", () => requeue(watch, shown(), target.to));
  const row = ({ inbox, reason, message }) => [
    time(message.timestamp),
    h("span.says", null, route(message.from, inbox), h("b", null, name(message.type)), code(message.payload)),
    h("span.problem", null, REASONS[reason] ?? reason),
  ];

  function view() {
    const all = watch.rows.letters;
    deep.update(filter.query, all, all ?? [], ({ message }) => isCut(message.payload));
    const letters = shown();
    const total = watch.overview.deadLetters;
    return [
      h("div.toolbar", null, search(filter, "Search dead letters"),
        h("span.faint", null, plural(letters.length, "letter"), all?.length >= MOST_LETTERS && total > all.length && `, of the oldest ${count(all.length)} of ${count(total)}`),
        watch.mayAct && letters.length > 0 && [recipientChoice(watch, target, "To their own inboxes"), requeueAll()], caveat(deep)),
      h("div.table.letters", null, heads("Sent", "Message", "Reason"), list.view(letters, row, screen.emptyText(all, "No dead letters."))),
    ];
  }
  return { title: "Dead letters", table: "letters", view };
}

/** The details of one dead letter. Each dead copy of a broadcast is a separate letter. */
function letterDetails(screen, letter, messageDetails) {
  const { watch } = screen;
  const { id, inbox, reason, message } = letter;
  const payload = wholeValue(async () => {
    const [found] = (await watch.call("message.dead", { after: String(id - 1), limit: 1 })).letters;
    return found?.id === id ? found.message.payload : undefined;
  });
  const control = requeueControl(screen, letter);
  function view() {
    const isDead = watch.rows.letters.some((each) => each.id === id);
    const known = watch.history.mail.get(message.id);
    return [
      facts({
        Route: route(message.from, inbox),
        State: badge(isDead ? "dead" : "requeued"),
        Reason: REASONS[reason] ?? reason,
        Sent: date(message.timestamp),
        Letter: id,
      }),
      section("Payload", payload(message.payload)),
      known && h("button.link", { onclick: () => screen.open(messageDetails(screen, known), { stack: true }) }, "The life of this message"),
      watch.mayAct && isDead && section("Send it again", control()),
    ];
  }
  return { title: message.type, table: "letters", view };
}

export function recipientChoice({ history: { crew } }, target, none) {
  const running = crew.all.filter((agent) => crew.isRunning(agent)).map((agent) => agent.name);
  return choice(target, "to", none, [ORCHESTRATOR, ...running], "Recipient");
}

export function requeueControl(screen, letter) {
  const target = { to: "" };
  const button = action(screen, "Requeue", null, () => requeue(screen.watch, [letter], target.to));
  return () => h("div.buttons", null, recipientChoice(screen.watch, target, "To the same inbox"), button());
}

/** Sends each letter that can be sent, and says why the others were not. */
async function requeue(watch, letters, to) {
  const { requeued, refused } = await watch.act("message.requeue", { ids: letters.map(({ id }) => id), to: to || null, each: true });
  const done = `Requeued ${plural(requeued.length, "letter")}.`;
  if (!refused.length) return done;
  const causes = [...new Set(refused.map(({ message }) => message))].slice(0, 3).join(". ");
  throw new Shortfall(`${requeued.length ? `${done} ` : ""}${plural(refused.length, "letter")} could not be requeued. ${causes}.`);
}

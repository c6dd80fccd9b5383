// One message, from being sent to its end.
import { isBroadcast, isOverheard } from "../data/mail.js";
import { h } from "../ui/dom.js";
import { count, date, duration } from "../ui/format.js";
import { badge, facts, name, route, section, time, tone } from "../ui/parts.js";
import { REASONS, requeueControl } from "./letters.js";
import { findQuestion, questionDetails } from "./questions.js";
import { eventData, wholeValue } from "./values.js";

const MOST_STEPS = 200;

export function messageDetails(screen, row) {
  const { watch } = screen;
  const message = watch.history.mail.get(row.question) ?? row;
  const id = String(message.seq);
  const answered = () => message.steps?.find((step) => step.reply);
  const payload = wholeValue(async () => (await eventData(watch, message.seq))?.payload);
  const reply = wholeValue(async () => (await eventData(watch, answered().reply.seq))?.payload);
  const controls = new Map();

  /** The way to requeue this one copy. A dead letter's id is the number of the event that made it. */
  function requeue(copy) {
    if (!watch.mayAct || copy?.state !== "dead") return null;
    if (!controls.has(copy.seq)) controls.set(copy.seq, requeueControl(screen, { id: String(copy.seq) }));
    return controls.get(copy.seq)();
  }

  function recipient([inbox, copy]) {
    const state = isOverheard(message, inbox, copy) ? "unread" : copy.state;
    return h("li", { key: inbox }, name(inbox), badge(state), state === "dead" && requeue(copy));
  }

  function view() {
    const isRefused = message.state === "refused";
    const question = findQuestion(watch, id);
    const copies = [...(message.copies ?? [])];
    const again = !isBroadcast(message) && requeue(copies[0]?.[1]);
    return [
      facts({
        Route: route(message.agent, message.to),
        State: message.state && stateOf(message, "span.badge"),
        Reason: isRefused && message.text,
        Priority: message.priority === "steer" && badge("steer"),
        Sent: date(message.at),
        Id: !isRefused && id,
      }),
      !isRefused && section(message.ask ? "Question" : "Payload", payload(message.text)),
      answered() && section("Answer", reply(answered().reply.text)),
      question && watch.mayAct &&
        h("div.buttons", null, h("button.primary", { onclick: () => screen.open(questionDetails(screen, question), { stack: true }) }, "Answer it")),
      isBroadcast(message) && !isRefused && section("Recipients", h("ul.recipients", { "aria-label": "Recipients" }, copies.map(recipient))),
      message.steps && section("Life", life(screen, message)),
      again && section("Send it again", again),
    ];
  }
  return { title: message.label, view };
}

export const stateOf = ({ state, share }, look, shade = tone) => h(look, { class: shade(state) }, share, state);

function life(screen, message) {
  const attempts = new Map();
  function words({ what, agent, reason, to, newId, isLate }) {
    if (what === "dead") return ["Dead in the inbox of ", name(agent), `: ${REASONS[reason] ?? reason}`];
    if (what === "abandoned") return [name(agent), " stopped waiting for an answer"];
    if (what === "answered") return ["Answered by ", name(agent), isLate && ", when the asker no longer waited"];
    if (what === "acknowledged") return ["Acknowledged by ", name(agent)];
    if (what === "requeued") {
      const next = screen.watch.history.mail.get(newId);
      const follow = () => screen.open(messageDetails(screen, next), { stack: true });
      return ["Requeued to ", name(to), next && [" as ", h("button.link", { onclick: follow }, `message ${newId}`)]];
    }
    attempts.set(agent, (attempts.get(agent) ?? 0) + 1);
    return ["Delivered to ", name(agent), attempts.get(agent) > 1 && `, attempt ${attempts.get(agent)}`];
  }
  const step = (what, text, when) => h("li", null, h("span.dot", { class: tone(what) }), h("span", null, text), when);
  const returned = [...message.copies].filter(([, copy]) => copy.state === "pending" && copy.hasReturned);
  return h("ol.life", null,
    step("sent", ["Sent by ", name(message.agent)], time(message.at)),
    message.steps.slice(0, MOST_STEPS).map((each) => step(each.what, words(each), h("span.time", null, `+${duration(each.at - message.at)}`))),
    message.steps.length > MOST_STEPS && step("", `${count(message.steps.length - MOST_STEPS)} more steps`),
    returned.map(([inbox]) => step("pending", ["Back in the inbox of ", name(inbox), ": its lease ended without an acknowledgement"])),
    message.state === "pending" && !message.steps.length && step("pending", "Not delivered yet"),
    message.state === "unknown" && step("unknown", "The message has left the inbox, but the relay no longer has the events that say how"));
}

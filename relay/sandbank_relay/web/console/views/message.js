// One message, from being sent to its end.
import { h } from "../ui/dom.js";
import { date, duration } from "../ui/format.js";
import { badge, facts, name, route, section, time, tone } from "../ui/parts.js";
import { composer, eventData, wholeValue } from "./actions.js";
import { requeueing, REASONS } from "./letters.js";

const MOST_STEPS = 200;

export function messageDetails(screen, row) {
  const { watch } = screen;
  const message = watch.history.messages.get(row.question) ?? row;
  const id = String(message.seq);
  const whole = ({ seq, text }) => wholeValue(text, async () => (await eventData(watch, seq))?.payload);
  const payload = whole(message);
  const answer = composer("Answer", "Sent as text", (text) => watch.act("message.reply", { id, payload: text }));
  const requeue = requeueing(watch, () => letters());
  const letters = () => (watch.rows.letters ?? []).filter((letter) => letter.message.id === id);
  let reply;

  function view() {
    const answered = message.steps?.find((step) => step.reply);
    if (answered) reply ??= whole(answered.reply);
    const isRefused = message.state === "refused";
    return [
      facts({
        Route: route(message.agent, message.to),
        State: message.state && badge(message.state),
        Reason: isRefused && message.text,
        Priority: message.priority === "steer" && badge("steer"),
        Sent: date(message.at),
        Id: !isRefused && id,
      }),
      !isRefused && section(message.ask ? "Question" : "Payload", payload()),
      reply && section("Answer", reply()),
      watch.mayAct && watch.history.questions.has(message) && section("Your answer", answer()),
      message.steps && !isRefused && section("Life", life(message)),
      letters().length > 0 && requeue(),
    ];
  }
  return { title: message.label, view };
}

function life(message) {
  const attempts = new Map();
  const words = ({ what, agent, reason }) => {
    if (what === "dead") return ["Dead in the inbox of ", name(agent), `: ${REASONS[reason] ?? reason}`];
    if (what !== "delivered") return [what === "answered" ? "Answered by " : "Acknowledged by ", name(agent)];
    attempts.set(agent, (attempts.get(agent) ?? 0) + 1);
    return ["Delivered to ", name(agent), attempts.get(agent) > 1 && `, attempt ${attempts.get(agent)}`];
  };
  const step = (what, text, when) => h("li", null, h("span.dot", { class: tone(what) }), h("span", null, text), when);
  return h("ol.life", null,
    step("sent", ["Sent by ", name(message.agent)], time(message.at)),
    message.steps.slice(0, MOST_STEPS).map((each) => step(each.what, words(each), h("span.time", null, `+${duration(each.at - message.at)}`))),
    message.steps.length > MOST_STEPS && step("", `${message.steps.length - MOST_STEPS} more steps`),
    message.state === "pending" && step("pending", "No delivery seen yet"));
}

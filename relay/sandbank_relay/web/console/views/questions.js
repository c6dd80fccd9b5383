// The questions to the orchestrator whose askers still wait, as the relay lists them.
import { h } from "../ui/dom.js";
import { date, excerpt, pretty } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, block, code, facts, heads, name, section, time } from "../ui/parts.js";
import { composer } from "./actions.js";

export const gistOf = ({ type, payload }) => excerpt(payload, 300) || type;

/** Nobody can answer in a session that has ended, or whose relay cannot be reached. */
export const openQuestions = (watch) => (watch.isLive && watch.rows.questions) || [];

export function questionsTab(screen) {
  const list = new List({ label: "Questions", identify: ({ id }) => id, open: (question) => screen.open(questionDetails(screen, question)) });
  const row = (question) => [time(question.timestamp), h("span.says", null, name(question.from), h("b", null, name(question.type)), code(gistOf(question)))];
  const view = () =>
    h("div.table.questions", null, heads("Asked", "Question"),
      list.view(openQuestions(screen.watch), row, screen.emptyText(screen.watch.rows.questions, "Nobody is waiting for an answer from you.")));
  return { title: "Questions", view };
}

export function questionDetails(screen, question) {
  const { watch } = screen;
  const answer = answering(screen, question.id);
  function view() {
    const message = watch.history.mail.get(question.id);
    const isOpen = watch.rows.questions.some(({ id }) => id === question.id);
    const reply = message?.steps.find((step) => step.reply)?.reply;
    return [
      facts({
        From: name(question.from),
        State: badge(isOpen ? "waiting" : message?.outcome ?? "no longer open"),
        Asked: date(question.timestamp),
        Id: question.id,
      }),
      section("Question", block(pretty(question.payload))),
      reply && section("Answer", block(reply.text)),
      answer(),
    ];
  }
  return { title: question.type, view };
}

/** The form that answers a question, for as long as it is open. The first answer stands. */
export function answering(screen, id) {
  const { watch } = screen;
  const answer = composer(screen, "Answer", "Sent as text", async (idempotencyKey, payload) => {
    await watch.act("message.reply", { id, payload, strict: true, idempotencyKey });
    return "Answered.";
  });
  return () => watch.mayAct && watch.rows.questions?.some((question) => question.id === id) && section("Your answer", answer());
}

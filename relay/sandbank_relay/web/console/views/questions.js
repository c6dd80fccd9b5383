// What waits for a person: approvals, plans, AskUser, and any other question to the orchestrator.
import { APPROVAL_REQUEST, isOnBehalf, senderOf } from "../data/crew.js";
import { gist } from "../data/history.js";
import { h } from "../ui/dom.js";
import { date, excerpt, pretty, revealed } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, block, code, diff, facts, heads, name, section, time } from "../ui/parts.js";
import { action, composer, Shortfall } from "./actions.js";

const PLAN_TOOL = "ExitPlanMode";
/** The arguments of Edit and Write that their diff shows better. */
const IN_THE_DIFF = ["old_string", "new_string", "content"];

/** Each kind has a `title`, a one-line `gist`, the `content` to decide on, and a `form`. */
const PLAIN = {
  title: ({ type }) => type,
  gist: ({ type, payload }) => excerpt(payload, 300) || type,
  content: ({ payload }) => section("Question", block(pretty(payload))),
  form: textForm,
};
const APPROVAL = {
  title: ({ payload: { tool } }) => (tool === PLAN_TOOL ? "Plan" : `Approve ${tool}`),
  gist: ({ payload: { tool, args } }) =>
    tool === PLAN_TOOL ? "to go ahead with its plan" : revealed(`to use ${tool}: ${excerpt(gist(args), 300)}`),
  content({ payload: { args, diff: changes } }) {
    const shown = Object.entries(args ?? {}).filter(([key]) => !(changes && IN_THE_DIFF.includes(key)));
    return h("div.record", null,
      shown.map(([key, value]) => section(key, block(revealed(pretty(value ?? "null"))))),
      changes && section("Changes", diff(revealed(changes))));
  },
  form: approvalForm,
};
const ASK_USER = {
  title: () => "Questions",
  gist: ({ payload }) => excerpt(payload.questions[0]?.question, 300),
  content: () => null,
  form: choicesForm,
};

function kindOf(question) {
  if (!isOnBehalf(question)) return PLAIN;
  if (question.type === APPROVAL_REQUEST) return APPROVAL;
  return Array.isArray(question.payload.questions) ? ASK_USER : PLAIN;
}

export const gistOf = (question) => kindOf(question).gist(question);

/** Nobody can answer in a session that has ended, or whose relay cannot be reached. */
export const openQuestions = (watch) => (watch.isLive && watch.rows.questions) || [];
export const findQuestion = (watch, id) => watch.rows.questions?.find((question) => question.id === id);

export function questionsTab(screen) {
  const list = new List({ label: "Questions", identify: ({ id }) => id, open: (question) => screen.open(questionDetails(screen, question)) });
  const row = (question) => [time(question.timestamp), h("span.says", null, h("b", null, name(senderOf(question))), code(gistOf(question)))];
  const view = () =>
    h("div.table.questions", null, heads("Asked", "Question"),
      list.view(openQuestions(screen.watch), row, screen.emptyText(screen.watch.rows.questions, "Nobody is waiting for an answer from you.")));
  return { title: "Questions", view };
}

export function questionDetails(screen, question) {
  const { watch } = screen;
  const { id, timestamp, payload } = question;
  const kind = kindOf(question);
  const form = kind.form(screen, question, async (idempotencyKey, answer) => {
    await watch.act("message.reply", { id, payload: answer, strict: true, idempotencyKey });
  });
  function view() {
    const message = watch.history.mail.get(id);
    const isOpen = Boolean(findQuestion(watch, id));
    const reply = message?.steps.find((step) => step.reply)?.reply;
    const mayAnswer = isOpen && watch.mayAct;
    return [
      facts({
        From: name(senderOf(question)),
        State: badge(isOpen ? "waiting" : message?.outcome ?? "no longer open"),
        Asked: date(timestamp),
        Until: isOpen && kind !== PLAIN && payload.expiresAt && date(payload.expiresAt),
        Id: id,
      }),
      kind.content(question) ?? (!mayAnswer && PLAIN.content(question)),
      reply && section("Answer", block(reply.text)),
      mayAnswer && section("Your answer", form()),
    ];
  }
  return { title: kind.title(question), view, isWide: Boolean(kind === APPROVAL && (payload.diff || payload.tool === PLAN_TOOL)) };
}

function textForm(screen, _, send) {
  return composer(screen, "Answer", "Sent as text", (key, text) => send(key, text).then(() => "Answered."));
}

function approvalForm(screen, { payload: { tool } }, send) {
  let reason = "";
  const subject = tool === PLAN_TOOL ? "the plan" : `this call of ${tool}`;
  const decide = (label, confirmation, answer, outcome) => action(screen, label, confirmation, (key) => send(key, answer()).then(() => outcome));
  const approve = decide("Approve", null, () => ({ approved: true }), `Approved ${subject}.`);
  const always = decide("Approve for the whole run", `Allow every call of ${tool}`, () => ({ approved: true, always: true }), `Approved ${tool} for the whole run.`);
  const refuse = decide("Refuse", null, () => ({ approved: false, reason: reason.trim() || undefined }), `Refused ${subject}.`);
  return () => [
    h("div.buttons", null, approve("button.primary"), tool !== PLAN_TOOL && always()),
    h("div.buttons", null,
      h("input.reason", { "aria-label": "Reason", placeholder: "Why not? The agent reads this.", oninput: ({ target }) => (reason = target.value) }),
      refuse()),
  ];
}

/** AskUser: each question takes one of its options, or several, or any other text. */
function choicesForm(screen, { payload: { questions } }, send) {
  const drafts = questions.map(() => ({ chosen: new Set(), other: "" }));
  const submit = action(screen, "Answer", null, async (key) => {
    const answers = questions.map(({ id, question, multiSelect }, index) => {
      const { chosen, other } = drafts[index];
      const given = [...chosen, other.trim()].filter(Boolean);
      if (!given.length) throw new Shortfall(`Nothing was sent: "${question}" has no answer yet.`);
      return [id, multiSelect ? given : given.at(-1)];
    });
    await send(key, { answers: Object.fromEntries(answers) });
    return "Answered.";
  });

  function fieldset({ question, options, multiSelect }, index) {
    const draft = drafts[index];
    function choose(label, isChecked) {
      if (!multiSelect) Object.assign(draft, { chosen: new Set(), other: "" });
      draft.chosen[isChecked ? "add" : "delete"](label);
    }
    function type(text) {
      draft.other = text;
      if (!multiSelect) draft.chosen.clear();
    }
    const option = ({ label, description }) =>
      h("label", null,
        h("input", {
          type: multiSelect ? "checkbox" : "radio",
          name: `question-${index}`,
          onchange: ({ target }) => choose(label, target.checked),
          after: (node) => (node.checked = draft.chosen.has(label)),
        }),
        h("span", null, label, description && h("span.faint", null, ` ${description}`)));
    return h("fieldset", null, h("legend", null, question), (options ?? []).map(option),
      h("input", { "aria-label": "Another answer", placeholder: "Another answer", value: draft.other, oninput: ({ target }) => type(target.value) }));
  }
  return () => [questions.map(fieldset), h("div.buttons", null, submit("button.primary"))];
}

// One agent: how it ended or what it does, what it was told, and the ways to intervene.
import { senderOf } from "../data/crew.js";
import { isMail } from "../data/history.js";
import { RUN_PARTS } from "../data/watch.js";
import { h } from "../ui/dom.js";
import { count, date, plural, pretty } from "../ui/format.js";
import { badge, block, blockAtEnd, code, facts, name, remembering, section } from "../ui/parts.js";
import { action, composer, Shortfall } from "./actions.js";
import { outcomeOf, rowDetails } from "./activity.js";
import { cost, doing } from "./agents.js";
import { recipientChoice } from "./letters.js";
import { gistOf, openQuestions, questionDetails } from "./questions.js";
import { PART_TITLES, runPartDetails } from "./run.js";
import { eventData, fetched, wholeValue } from "./values.js";

const RECENT = 6;

export function agentDetails(screen, agent) {
  const { watch } = screen;
  const { history } = watch;
  const { crew } = history;
  const completion = fetched(async () => (await watch.read("sandbox.result", { name: agent.name })).completion);
  const prompt = wholeValue(async () => (await eventData(watch, agent.prompt.seq))?.data?.text);
  const controls = interventions(screen, agent);

  const latest = (fits) => history.rows.filter((row) => row.seq >= agent.registered && fits(row)).slice(-RECENT).reverse();
  const recent = remembering(() => ({
    mail: latest((row) => isMail(row) && row.state !== "refused" && (row.to === agent.name || row.copies?.has(agent.name))),
    tools: latest((row) => row.kind === "tool" && row.agent === agent.name),
  }));
  const entry = (row, state, ...lead) =>
    h("button.entry", { onclick: () => screen.open(rowDetails(screen, row), { stack: true }) },
      h("span", null, lead, h("b", null, name(row.label))), state || h("span"), code(row.text));
  const mailEntry = (row) => {
    const state = row.to === null ? row.copies.get(agent.name).state : row.state;
    return entry(row, state && badge(state), name(row.agent), " · ");
  };
  const questionEntry = (question) =>
    h("button.entry", { onclick: () => screen.open(questionDetails(screen, question), { stack: true }) }, h("span", null, gistOf(question)));
  const showAll = (label, tab, kind) =>
    h("button.link", {
      onclick() {
        Object.assign(screen.filter, { agent: agent.name, query: "", state: "", kind });
        screen.showTab(tab);
        screen.close();
      },
    }, label);
  const partButton = (part) =>
    h("button", { onclick: () => screen.open(runPartDetails(screen, agent, part), { stack: true }) }, PART_TITLES[part]);

  function ending() {
    const { value, problem } = completion(`${agent.registered} ${agent.entry.status}`);
    const summary = value?.summary ?? agent.entry.summary;
    return [
      summary && section("Summary", (agent.entry.status === "failure" && value ? blockAtEnd : block)(pretty(summary))),
      value?.result != null && section("Result", block(pretty(value.result))),
      !value && problem && section("Result", problem),
    ];
  }

  function view() {
    const { entry: { status, pending, online, lastSeen }, usage } = agent;
    const { mail, tools } = recent(history.version, agent.registered);
    const isRunning = crew.isRunning(agent);
    const asked = openQuestions(watch).filter((question) => senderOf(question) === agent.name);
    // The view keeps its shape, so that the field for steering keeps what is typed into it.
    return [
      facts({
        State: badge(crew.stateOf(agent)),
        [crew.waitsOf(agent).length ? "Waits" : "Doing"]: isRunning && doing(crew, agent),
        Parent: agent.parent,
        Inbox: agent.isRegistered && `${count(pending)} pending`,
        Seen: watch.isLive && (online ? "connected now" : lastSeen && date(lastSeen)),
        Tokens: usage.input + usage.output && `${count(usage.input)} in${usage.cached ? ` (${count(usage.cached)} cached)` : ""}, ${count(usage.output)} out`,
        Cost: usage.input + usage.output + usage.cost && cost(usage, history.hasGap),
      }),
      h("div.group", null, status !== null && ending(), asked.length > 0 && section("Waits for you", asked.map(questionEntry))),
      watch.overview.hasRunFolder && section("From the run's folder", h("div.buttons", null, RUN_PARTS.map(partButton))),
      watch.mayAct && (status === null ? controls.running() : controls.ended()),
      section("What it was told", agent.prompt && prompt(agent.prompt.text, agent.prompt.seq),
        mail.map(mailEntry), showAll("All its messages", "Messages", "")),
      tools.length > 0 &&
        section("Latest tool calls", tools.map((row) => entry(row, outcomeOf(row, "span.badge"))), showAll("All its tool calls", "Activity", "tool")),
    ];
  }
  return { title: agent.name, view };
}

function interventions(screen, agent) {
  const { watch } = screen;
  const steer = composer(screen, "Steer", "The agent reads this before its other messages", async (idempotencyKey, payload) => {
    await watch.act("message.send", { to: agent.name, type: "steer", priority: "steer", strict: true, payload, idempotencyKey });
    return `Sent to ${agent.name}.`;
  });
  const cancel = action(screen, "Cancel agent", "Really cancel it", async () => {
    await watch.act("sandbox.complete", { name: agent.name, status: "cancelled", reason: "cancelled", summary: "Cancelled from the console" });
    const { status } = agent.entry;
    if (status && status !== "cancelled") throw new Shortfall(`${agent.name} was not cancelled: it had already ended with ${status}.`);
    return `Cancelled ${agent.name}.`;
  });
  const target = { to: "" };
  const move = action(screen, "Move mail", null, async () => {
    if (!target.to) throw new Shortfall("Nothing was moved: choose who gets the mail first.");
    const { moved } = await watch.act("message.move", { name: agent.name, to: target.to });
    return moved ? `Moved ${plural(moved, "message")} to ${target.to}.` : `${agent.name} has no unread mail left.`;
  });
  return {
    running: () => section("Intervene", steer(cancel())),
    ended: () => agent.entry.pending > 0 &&
      section("Unread mail", h("div.buttons", null, recipientChoice(watch, target, "Choose a recipient"), move())),
  };
}

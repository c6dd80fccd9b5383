// An agent's log, conversation and diff. They come from the run's folder, through the run's own relay.
import { h } from "../ui/dom.js";
import { block, blockAtEnd, diff, prose } from "../ui/parts.js";
import { fetched } from "./values.js";

export const PART_TITLES = { log: "Log", conversation: "Conversation", diff: "Diff" };
const REFRESH_MS = 3000;
const NOTHING = {
  log: "This agent has written nothing.",
  conversation: "This agent has no conversation. It is not a model or a coding agent, or it has not started yet.",
  diff: "This agent has changed no file.",
};
const SPEAKERS = { system: "System", user: "Told", model: "Model", thinking: "Thinking", call: "Calls", output: "Output of" };

const turn = ({ role, name, text }) =>
  h("section.turn", { class: role }, h("h3", null, SPEAKERS[role], name && [" ", h("code", null, name)]), (role === "output" ? blockAtEnd : block)(text));
const RENDERERS = {
  log: ({ text }) => text && block(text),
  conversation: ({ turns }) => turns?.map(turn),
  diff: ({ text }) => text && diff(text),
};

export function runPartDetails({ watch }, agent, part) {
  const content = fetched(async () => (await watch.read("run.read", { agent: agent.name, part })).content);
  /** The end of a log or a conversation is what explains a failure. */
  const scrollToEnd = (node, isNew) => isNew && part !== "diff" && node.scrollIntoView({ block: "end" });

  function view() {
    const isChanging = watch.history.crew.isRunning(agent);
    const { value, problem } = content(isChanging ? Math.floor(Date.now() / REFRESH_MS) : watch.status);
    if (!value) return problem ?? h("p.faint", null, value === null ? NOTHING[part] : "Loading…");
    return h("div.record", { after: scrollToEnd }, value.note && h("p.faint", null, prose(value.note)), RENDERERS[part](value), problem);
  }
  return { title: `${PART_TITLES[part]} of ${agent.name}`, view, isWide: true };
}

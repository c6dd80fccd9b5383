// One session: what needs attention, the agents, a tab, and the details of one thing.
import { isRunning } from "../data/crew.js";
import { Watch } from "../data/watch.js";
import { focusIfNew, h, redraw } from "../ui/dom.js";
import { count, plural, short } from "../ui/format.js";
import { badge, name, prose } from "../ui/parts.js";
import { activityTab } from "./activity.js";
import { agentsPane, cost } from "./agents.js";
import { contextTab } from "./context.js";
import { jobsTab } from "./jobs.js";
import { lettersTab } from "./letters.js";
import { messageDetails } from "./message.js";
import { messagesTab } from "./messages.js";
import { circle, waitsTab } from "./waits.js";

let opened = 0;

export class SessionScreen {
  /** The messages and the activity share this. */
  filter = { query: "", agent: "", state: "", kind: "" };
  #details = null;
  #opener = null;
  #showsAgents = true; // on a narrow screen, where they are a tab

  constructor(token, session) {
    this.watch = new Watch(token, session, redraw);
    this.agents = agentsPane(this);
    this.tabs = [messagesTab, activityTab, contextTab, waitsTab, jobsTab, lettersTab].map((make) => make(this));
    [this.tab] = this.tabs;
  }

  stop() {
    this.watch.stop();
  }

  showTab(title) {
    this.tab = this.tabs.find((tab) => tab.title === title);
    this.#showsAgents = false;
    this.watch.want(this.tab.table);
  }

  /** Shows {title, view} beside the tab. */
  open(details) {
    if (!document.activeElement.closest(".details")) this.#opener = document.activeElement;
    this.#details = { ...details, key: ++opened };
  }

  close() {
    if (document.activeElement.closest(".details")) this.#opener?.focus();
    this.#details = null;
  }

  pressed(key) {
    if (key === "Escape") this.close();
    else if (this.tabs[key - 1]) this.showTab(this.tabs[key - 1].title);
    redraw();
  }

  heading(listSessions) {
    const { session, status, isClosed, mayAct, mayList, history } = this.watch;
    const { usage, agents } = history.crew;
    const figure = (value, label) => h("span", null, h("b", null, value), ` ${label}`);
    return [
      mayList && h("button.quiet", { onclick: listSessions }, "Sessions"),
      mayList && h("span.faint", null, "/"),
      h("h1", null, name(session)),
      h("span", { role: "status" }, badge(isClosed && status === "live" ? "closed" : status)),
      !mayAct && !isClosed && status === "live" && badge("read-only"),
      h("div.totals", { title: history.hasGap ? "Some events are gone, so tokens and cost are lower bounds" : null },
        figure(`${[...agents.values()].filter(isRunning).length}/${agents.size}`, "running"),
        figure(`${history.hasGap ? "≥ " : ""}${short(usage.input + usage.output)}`, "tokens"),
        figure(cost(usage, history.hasGap), "spent")),
    ];
  }

  view() {
    const tab = (title, isCurrent, onclick) =>
      h("button.tab", { "aria-current": isCurrent, onclick, class: title === "Agents" ? "narrow" : null }, title);
    const details = this.#details;
    return h("main.session", { key: this, class: this.#showsAgents ? "shows-agents" : null },
      h("div.notices", null, this.#notices()),
      this.agents.view(),
      h("nav.tabs", { "aria-label": "Views" },
        tab("Agents", this.#showsAgents, () => (this.#showsAgents = true)),
        this.tabs.map((each) => tab(each.title, each === this.tab, () => this.showTab(each.title)))),
      h("div.panel", { key: this.tab.title }, this.tab.view()),
      details && h("aside.details", { key: details.key, "aria-label": "Details" },
        h("header", null,
          h("h2", null, name(details.title)),
          h("button.quiet", { "aria-label": "Close details", onclick: () => this.close(), after: focusIfNew }, "✕")),
        details.view()));
  }

  #notices() {
    const { history, problem, status, isClosed, rows } = this.watch;
    const notice = (tone, onclick, ...content) => h("button.notice", { class: tone, onclick }, content);
    const [cycle, ...moreCycles] = history.crew.cycles;
    const [question, ...moreQuestions] = isClosed ? [] : [...history.questions].filter(({ agent }) => isRunning(history.crew.agents.get(agent)));
    const others = ({ length }) => length > 0 && ` (and ${count(length)} more)`;
    return [
      problem && h("p.notice.bad", { role: "alert" }, prose(problem)),
      status === "reconnecting" && h("p.notice.warn", null,
        prose("The relay cannot be reached, so this may be out of date. Trying again. If the run has ended, `sandbank console` opens it again.")),
      cycle && notice("bad", () => this.showTab("Waits and locks"), h("b", null, "Circle of waits "), circle(cycle), others(moreCycles)),
      question && notice("warn", () => this.open(messageDetails(this, question)),
        h("b", null, name(question.agent), " asks "), (question.text || question.label).slice(0, 90), others(moreQuestions)),
      rows.letters?.length > 0 && !isClosed &&
        notice("bad", () => this.showTab("Dead letters"), h("b", null, plural(rows.letters.length, "dead letter"))),
    ];
  }
}

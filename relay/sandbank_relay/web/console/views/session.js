// One session: what needs attention, the agents, a tab, and the details of one thing.
import { senderOf } from "../data/crew.js";
import { Watch } from "../data/watch.js";
import { focusIfNew, h, redraw } from "../ui/dom.js";
import { count, plural, short } from "../ui/format.js";
import { badge, name, prose } from "../ui/parts.js";
import { activityTab } from "./activity.js";
import { agentDetails } from "./agent.js";
import { agentsPane, cost, doing } from "./agents.js";
import { contextTab } from "./context.js";
import { jobsTab } from "./jobs.js";
import { lettersTab } from "./letters.js";
import { messageDetails } from "./message.js";
import { messagesTab } from "./messages.js";
import { gistOf, openQuestions, questionDetails, questionsTab } from "./questions.js";
import { deadlock, waitsTab } from "./waits.js";

const SUCCESS_SHOWN_MS = 8000;
let opened = 0;

export class SessionScreen {
  /** The messages and the activity share this. */
  filter = { query: "", agent: "", state: "", kind: "" };
  jobFilter = { query: "", state: "" };
  /** A stack of details. The last entry is on the screen. */
  #details = [];
  #opener = null;
  #report = null;
  #showsAgents = true; // on a narrow screen, where they are a tab

  constructor(token, session) {
    this.watch = new Watch(token, session, redraw);
    this.agents = agentsPane(this, agentDetails);
    this.tabs = [messagesTab(this), activityTab(this), contextTab(this), waitsTab(this), jobsTab(this), lettersTab(this, messageDetails), questionsTab(this)];
    [this.tab] = this.tabs;
  }

  stop() {
    this.watch.stop();
  }

  showTab(title) {
    this.tab = this.tabs.find((tab) => tab.title === title);
    this.#showsAgents = false;
    if (this.#details.at(-1)?.isWide) this.#details.pop(); // It would cover the tab.
    this.#wantTables();
  }

  /** Shows {title, view, table?, isWide?} beside the tab. With `stack`, a button leads back. */
  open(details, { stack = false } = {}) {
    if (!document.activeElement.closest(".details")) this.#opener = document.activeElement;
    this.#details = [...(stack ? this.#details : []), { ...details, key: ++opened }];
    this.#wantTables();
  }

  close() {
    if (document.activeElement.closest(".details")) this.#opener?.focus();
    this.#details = [];
    this.#wantTables();
  }

  #wantTables() {
    this.watch.want([this.tab, ...this.#details].map(({ table }) => table).filter(Boolean));
  }

  /** Says how an action ended. The screen shows this, because a control often disappears once it has worked. */
  report(text, { isProblem = false } = {}) {
    const report = (this.#report = { text, isProblem });
    if (isProblem) return;
    setTimeout(() => {
      if (this.#report === report) this.#report = null;
      redraw();
    }, SUCCESS_SHOWN_MS);
  }

  /** What a table says when it shows no row. */
  emptyText(rows, none) {
    if (rows) return none;
    return ["reconnecting", "refused"].includes(this.watch.status) ? "This could not be read from the relay." : "Loading…";
  }

  pressed(key) {
    if (key === "Escape") this.close();
    else if (this.tabs[key - 1]) this.showTab(this.tabs[key - 1].title);
    redraw();
  }

  heading(listSessions) {
    const { session, status, isLive, mayAct, mayList, history } = this.watch;
    const { crew } = history;
    const { all, usage } = crew;
    const running = crew.insteadOfRunning === "unknown" ? "?" : all.filter((agent) => crew.isRunning(agent)).length;
    const figure = (value, label) => h("span", null, h("b", null, value), ` ${label}`);
    return [
      mayList && h("button.quiet", { onclick: listSessions }, "Sessions"),
      mayList && h("span.faint", null, "/"),
      h("h1", null, name(session)),
      h("span", { role: "status" }, badge(status)),
      isLive && !mayAct && badge("read-only"),
      h("div.totals", { title: history.hasGap ? "Some events are gone, so tokens and cost are lower bounds" : null },
        figure(`${running}/${all.length}`, "running"),
        figure(`${history.hasGap ? "≥ " : ""}${short(usage.input + usage.output)}`, "tokens"),
        figure(cost(usage, history.hasGap), "spent")),
    ];
  }

  view() {
    const tab = (title, isCurrent, onclick) =>
      h("button.tab", { "aria-current": isCurrent, onclick, class: title === "Agents" ? "narrow" : null }, title);
    const details = this.#details.at(-1);
    const report = this.#report;
    return h("main.session", { key: this, class: this.#showsAgents ? "shows-agents" : null },
      h("div.notices", null, this.#notices()),
      this.agents.view(),
      h("nav.tabs", { "aria-label": "Views" },
        tab("Agents", this.#showsAgents, () => (this.#showsAgents = true)),
        this.tabs.map((each) => tab(each.title, each === this.tab, () => this.showTab(each.title)))),
      h("div.panel", { key: this.tab.title }, this.tab.view()),
      details && h("aside.details", { key: details.key, "aria-label": "Details", class: details.isWide ? "wide" : null },
        h("header", null,
          this.#details.length > 1 && h("button.quiet", { "aria-label": "Previous details", onclick: () => this.#details.pop() }, "←"),
          h("h2", null, name(details.title)),
          h("button.quiet", { "aria-label": "Close details", onclick: () => this.close(), after: focusIfNew }, "✕")),
        details.view()),
      h("div.reports", { "aria-live": "polite" }, report &&
        h("p.report", { key: report, class: report.isProblem ? "bad" : "good", role: report.isProblem ? "alert" : null },
          h("span", null, report.text),
          h("button.quiet", { "aria-label": "Dismiss", onclick: () => (this.#report = null) }, "✕"))));
  }

  #notices() {
    const { watch } = this;
    const { history: { crew }, problem, status, isLive, overview: { deadLetters, failedJobs } } = watch;
    const notice = (tone, onclick, ...content) => h("button.notice", { class: tone, onclick }, content);
    const more = ([, ...others], tone, onclick) => others.length > 0 && notice(tone, onclick, `and ${count(others.length)} more`);
    const deadlocks = isLive ? crew.deadlocks : [];
    const questions = openQuestions(watch);
    const failed = crew.all.filter(({ entry }) => entry.status === "failure");
    const showWaits = () => this.showTab("Waits and locks");
    const showFailedJobs = () => {
      Object.assign(this.jobFilter, { query: "", state: "failure" });
      this.showTab("Jobs");
    };
    const showFailedAgents = () => {
      this.agents.filter.state = "failure";
      this.#showsAgents = true;
    };
    return [
      problem && h("p.notice.bad", { role: "alert" }, prose(problem)),
      status === "reconnecting" && h("p.notice.warn", null,
        prose("The relay cannot be reached, so this may be out of date. Trying again. If the run has ended, `sandbank console` opens it again.")),
      status === "interrupted" && h("p.notice.warn", null,
        prose(`The supervisor of this run stopped before the run finished. To continue the run, use \`sandbank run --resume ${watch.session}\` on the machine that started it.`)),
      deadlocks.length > 0 && notice("bad", showWaits, deadlock(deadlocks[0])),
      more(deadlocks, "bad", showWaits),
      questions.length > 0 && notice("warn", () => this.open(questionDetails(this, questions[0])),
        h("b", null, name(senderOf(questions[0])), " asks "), gistOf(questions[0]).slice(0, 90)),
      more(questions, "warn", () => this.showTab("Questions")),
      failed.length > 0 && notice("bad", () => this.open(agentDetails(this, failed[0])),
        h("b", null, name(failed[0].name), " failed "), doing(crew, failed[0]).slice(0, 90)),
      more(failed, "bad", showFailedAgents),
      failedJobs > 0 && notice("bad", showFailedJobs, h("b", null, plural(failedJobs, "failed job"))),
      isLive && deadLetters > 0 && notice("bad", () => this.showTab("Dead letters"), h("b", null, plural(deadLetters, "dead letter"))),
    ];
  }
}

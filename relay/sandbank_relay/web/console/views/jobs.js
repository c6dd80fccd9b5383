import { DeepSearch } from "../data/search.js";
import { errorIn, MOST_JOBS } from "../data/tables.js";
import { h, redraw } from "../ui/dom.js";
import { count, date, isCut, matcher, plural, pretty } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, block, blockAtEnd, caveat, choice, code, facts, heads, name, search, section } from "../ui/parts.js";
import { action } from "./actions.js";
import { agentDetails } from "./agent.js";
import { fetched } from "./values.js";

const STATES = ["blocked", "ready", "claimed", "success", "failure", "cancelled"];
const REASONS = {
  failed: "failed it",
  released: "gave it up",
  expired: "let its claim run out",
  holder_gone: "ended or restarted while holding it",
};

const attempts = (job) => `${job.attempt} of ${job.maxAttempts}`;

export function jobsTab(screen) {
  const { watch, jobFilter: filter } = screen;
  const list = new List({ label: "Jobs", identify: ({ id }) => id, open: (job) => screen.open(jobDetails(screen, job)) });
  const deep = new DeepSearch(watch, ["jobs", "results"], redraw);
  const row = (job) => [
    h("span.says", null, h("b", null, name(job.title)), code(job.result)),
    h("span", null, badge(job.state)),
    name(job.holder ?? ""),
    h("span.time", null, attempts(job)),
  ];

  function view() {
    const all = watch.rows.jobs;
    deep.update(filter.query, all, all ?? [], (job) => isCut(job.payload) || isCut(job.result));
    const matches = matcher(filter.query);
    const jobs = (all ?? []).filter((job) =>
      (!filter.state || job.state === filter.state) && (matches(job.title, job.holder, job.payload, job.result) || deep.ids.has(job.id)));
    return [
      h("div.toolbar", null, search(filter, "Search jobs"), choice(filter, "state", "Any state", STATES),
        h("span.faint", null, plural(jobs.length, "job"), all?.length === MOST_JOBS && ` of the first ${count(MOST_JOBS)}`), caveat(deep)),
      h("div.table.jobs", null, heads("Job", "State", "Holder", "Attempt"), list.view(jobs, row, screen.emptyText(all, "No jobs to show."))),
    ];
  }
  return { title: "Jobs", table: "jobs", view };
}

function jobDetails(screen, opened) {
  const { watch } = screen;
  const { id, title } = opened;
  const find = (wanted) => watch.rows.jobs.find((job) => job.id === wanted);
  const whole = fetched(async () => (await watch.read("job.get", { id })).job);
  const retry = action(screen, "Retry job", null, async (idempotencyKey) => {
    const { reopened } = await watch.act("job.retry", { id, idempotencyKey });
    return `Reopened ${title}${reopened.length > 1 ? `, and ${plural(reopened.length - 1, "job")} that it had cancelled` : ""}.`;
  });
  const other = (job) =>
    h("button.entry", { onclick: () => screen.open(jobDetails(screen, job), { stack: true }) }, name(job.title), badge(job.state));
  /** If the holder crashed, its own details have the error. */
  function holderLink(holder) {
    const agent = watch.history.crew.find(holder);
    return agent ? h("button.link", { onclick: () => screen.open(agentDetails(screen, agent), { stack: true }) }, name(holder)) : name(holder);
  }
  const failure = ({ attempt, holder, reason, result, timestamp }) =>
    h("div.attempt", null,
      h("p", null, h("b", null, `Attempt ${attempt}: `), holderLink(holder), ` ${REASONS[reason] ?? reason}`),
      h("p.time", null, date(timestamp)),
      result !== null && blockAtEnd(pretty(errorIn(result))));

  function view() {
    const job = find(id);
    const { value, problem } = whole(`${job.state} ${job.attempt}`);
    const failures = value?.failedAttempts ?? [];
    const result = value ? value.result !== null && pretty(errorIn(value.result)) : job.result;
    const isShownAbove = job.state === "failure" && failures.length > 0 && pretty(errorIn(failures.at(-1).result)) === result;
    const dependents = watch.rows.jobs.filter(({ after }) => after.includes(id)).slice(0, 100);
    return [
      facts({ State: badge(job.state), Holder: job.holder, Attempt: attempts(job), Id: id }),
      watch.mayAct && job.state === "failure" && h("div.buttons", null, retry("button.primary")),
      failures.length > 0 && section("Failed attempts", failures.map(failure)),
      result && !isShownAbove && section("Result", block(result)),
      job.payload && section("Payload", block(value ? pretty(value.payload) : job.payload)),
      job.after.length > 0 && section("Comes after", job.after.map(find).map(other)),
      dependents.length > 0 && section("Comes before", dependents.map(other)),
      !value && (job.attempt > 1 || job.state === "failure") && problem,
    ];
  }
  return { title, table: "jobs", view };
}

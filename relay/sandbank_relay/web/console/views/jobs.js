import { MOST_JOBS } from "../data/tables.js";
import { h } from "../ui/dom.js";
import { count, matcher, plural } from "../ui/format.js";
import { List } from "../ui/list.js";
import { badge, choice, code, facts, heads, name, search, section } from "../ui/parts.js";

const STATES = ["blocked", "ready", "claimed", "success", "failure", "cancelled"];

export function jobsTab(screen) {
  const { rows } = screen.watch;
  const filter = { query: "", state: "" };
  const list = new List({ label: "Jobs", identify: ({ id }) => id, open: ({ id, title }) => screen.open({ title, view: () => details(id) }) });
  const find = (id) => rows.jobs.find((job) => job.id === id);
  const attempts = (job) => `${job.attempt} of ${job.maxAttempts}`;
  const row = (job) => [
    h("span.says", null, h("b", null, name(job.title)), code(job.result)),
    h("span", null, badge(job.state)),
    name(job.holder ?? ""),
    h("span.time", null, attempts(job)),
  ];

  function details(id) {
    const job = find(id);
    const need = (other) => h("p", null, name(find(other).title), " ", badge(find(other).state));
    return [
      facts({ State: badge(job.state), Holder: job.holder, Attempt: attempts(job), Id: id }),
      job.after.length > 0 && section("Comes after", job.after.map(need)),
      job.payload && section("Payload", h("pre", null, job.payload)),
      job.result && section("Result", h("pre", null, job.result)),
    ];
  }

  function view() {
    const matches = matcher(filter.query);
    const jobs = (rows.jobs ?? []).filter((job) => (!filter.state || job.state === filter.state) && matches(job.title, job.holder, job.payload));
    return [
      h("div.toolbar", null, search(filter, "Search jobs"), choice(filter, "state", "Any state", STATES),
        h("span.faint", null, plural(jobs.length, "job"), rows.jobs?.length === MOST_JOBS && ` of the first ${count(MOST_JOBS)}`)),
      h("div.table.jobs", null, heads("Job", "State", "Holder", "Attempt"), list.view(jobs, row, rows.jobs ? "No jobs to show." : "Loading…")),
    ];
  }
  return { title: "Jobs", table: "jobs", view };
}

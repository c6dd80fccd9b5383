"""The console of a real `sandbank run`: while it runs, as it ends, and when it is opened again."""

import json
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from support.browser import button, details, rows
from support.command import Sandbank, finish
from support.models import KEY, MODELS, Call, ModelServer, turns
from support.relay import until

WAIT_FOR_GO = "until sandbank-agent recv --wait 300 | grep -q proceed; do :; done"
PROMPT = "Mend the build.\n\n" + "Some background. " * 300 + "\nThe last line."


@pytest.fixture
def sandbank(tmp_path):
    return Sandbank(tmp_path)


@contextmanager
def running(sandbank, team, env=None):
    """Gives the process of a run and its session's id."""
    (sandbank.folder / "team.toml").write_text(f'providers = ["local"]\n{team}')
    with sandbank.start("run", "--json", "team.toml", env=env) as process:
        try:
            said = ""
            while not (found := re.search(r"\d{8}-\d{6}-\w{6}", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield process, found[0]
        finally:
            process.kill()


@contextmanager
def opened(page, sandbank, id):
    with sandbank.start("console", id) as server:
        try:
            page.goto(server.stdout.readline())
            yield
        finally:
            server.terminate()


def steer(page, name, text):
    rows(page, "Agents").filter(has=page.get_by_title(name, exact=True)).click()
    page.get_by_role("textbox", name="Steer").fill(text)
    button(page, "Steer").click()


def test_the_page_equals_the_json_of_a_run_whose_process_has_exited(page, sandbank):
    (sandbank.folder / "notes.txt").write_text("old\n")
    failing_command = f"seq 2000; echo {KEY} | tee leak; echo 'no rule for all' >&2; exit 3"
    replies = [
        Call("Bash", command="echo a passing command"),
        Call("Bash", command=failing_command),
        Call("Fail", reason="The build is beyond repair"),
    ]
    last = (
        f"{WAIT_FOR_GO}; sandbank-agent context set verdict late; "
        "sandbank-agent job run -- sh -c 'echo no compiler; exit 1'; "
        "echo new >notes.txt; echo 'Traceback:'; echo 'ValueError: the cause'; exit 1"
    )
    team = f"""
        jobs = [{{ title = "compile", max_attempts = 2 }}]
        agents.quick.command = "echo finished"
        agents.last.command = {json.dumps(last)}
        agents.coder = {{ model = "{MODELS["anthropic"]}", prompt = {json.dumps(PROMPT)} }}
    """
    with (
        ModelServer(turns({"Mend": replies})) as model,
        running(sandbank, team, model.env) as (process, id),
        opened(page, sandbank, id),
    ):
        expect(rows(page, "Agents").filter(has_text="coder")).to_contain_text(
            "failure", timeout=60_000
        )
        steer(page, "last", "proceed")
        outcome = json.loads(finish(process).stdout)

    def check_the_page():
        expect(page.get_by_role("status")).to_have_text("closed")
        expect(page.get_by_role("banner")).to_contain_text("0/3 running")
        for agent in outcome["agents"]:
            row = rows(page, "Agents").filter(has=page.get_by_title(agent["name"], exact=True))
            expect(row.locator(".state")).to_have_text(agent["status"])
            row.click()
            expect(details(page).get_by_role("heading", level=2)).to_have_text(agent["name"])
            summary = details(page).locator("pre").first
            expect(summary).to_have_js_property("textContent", agent["summary"])
        assert [agent["status"] for agent in outcome["agents"]] == ["success", "failure", "failure"]
        until(lambda: PROMPT in details(page).locator("pre").all_text_contents())

        button(page, "Conversation").click()
        expect(details(page)).to_contain_text("stdout:\na passing command")
        expect(details(page)).to_contain_text("exit_code: 3")
        expect(details(page)).not_to_contain_text(KEY)
        button(page, "Previous details").click()
        details(page).get_by_role("button", name="failed, exit 3").click()
        expect(details(page)).to_contain_text("2000\n[secret]\nno rule for all")
        rows(page, "Agents").filter(has_text="ValueError: the cause").click()
        button(page, "Log").click()
        expect(details(page)).to_contain_text("no compiler")
        button(page, "Previous details").click()
        button(page, "Diff").click()
        expect(details(page).locator(".removed, .added")).to_have_text(["-old", "+new"])
        page.keyboard.press("Escape")

        button(page, "Context").click()
        expect(rows(page, "Context")).to_contain_text(["verdictlate"])
        button(page, "Jobs").click()
        [job] = outcome["jobs"]
        expect(rows(page, "Jobs")).to_contain_text([f"{job['state']}last{job['attempt']} of 2"])
        rows(page, "Jobs").click()
        expect(details(page).locator(".attempt").last).to_contain_text("no compiler")

    check_the_page()
    with opened(page, sandbank, id):
        check_the_page()

    tail = sandbank.here("tail", id, "--type", "tool-result").stdout.splitlines()
    assert tail[1].endswith('2000\\n[secret]\\nno rule for all"') and "failed, exit 3" in tail[1]
    stored = b"".join(path.read_bytes() for path in sandbank.home.glob("runs/*/relay.db*"))
    assert b"no rule for all" in stored and KEY.encode() not in stored


def test_a_killed_run_is_never_shown_as_running(page, sandbank):
    with running(sandbank, 'agents.slow.command = "sleep 600"') as (process, id):
        with opened(page, sandbank, id):
            expect(rows(page, "Agents")).to_contain_text(["running"])
        process.kill()
        expect(rows(page, "Agents")).to_contain_text(["unknown"])
    with opened(page, sandbank, id):
        expect(page.get_by_role("status")).to_have_text("interrupted")
        expect(rows(page, "Agents")).to_contain_text(["interrupted"])
        expect(page.get_by_role("main")).to_contain_text(f"sandbank run --resume {id}")


def test_a_call_of_a_detached_run_is_approved_in_the_page(page, sandbank):
    (sandbank.folder / "notes.txt").write_text("old\n")
    (sandbank.folder / "team.toml").write_text(f"""
        providers = ["local"]
        [agents.coder]
        model = "{MODELS["anthropic"]}"
        prompt = "Mend the notes."
        policy.require_approval = [{{ tool = "Bash" }}, {{ tool = "Edit" }}]
    """)
    replies = [
        Call("Read", file_path="notes.txt"),
        Call("Edit", file_path="notes.txt", old_string="old", new_string="new"),
        Call("Bash", command="rm notes.txt"),
        lambda request: request.results[-1]["error"],
    ]
    with ModelServer(turns({"Mend": replies})) as model:
        id = sandbank("run", "--detach", "team.toml", env=model.env).stdout.strip()
        try:
            with opened(page, sandbank, id):
                page.get_by_role("button", name="coder asks to use Edit").click(timeout=90_000)
            expect(rows(page, "Agents")).to_contain_text(["waiting for your approval"])
            expect(details(page).locator(".removed, .added")).to_have_text(["-old", "+new"])
            button(page, "Approve").click()
            page.get_by_role("button", name="coder asks to use Bash: rm notes.txt").click()
            page.get_by_label("Reason").fill("I still need those")
            button(page, "Refuse").click()
            expect(page.get_by_role("status")).to_have_text("closed")
            expect(rows(page, "Agents")).to_have_text([re.compile("success.*I still need those")])
        finally:
            sandbank("cancel", id)
    assert "+new" in sandbank("diff", id).stdout

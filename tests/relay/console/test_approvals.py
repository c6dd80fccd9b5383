"""Approvals, plans and AskUser, in the form in which the supervisor asks them."""

from playwright.sync_api import expect

from support.browser import button, details, report, rows
from support.wire import LONG

EDIT = {
    "tool": "Edit",
    "args": {"file_path": "a.py", "old_string": "one", "new_string": "two"},
    "diff": "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-one\n+two\n",
}


def ask(caller, type, **payload):
    """Gives a function that waits for the answer."""
    question = {"to": "orchestrator", "type": type, "payload": {"agent": "ann", **payload}}
    id = caller("message.send", ask=True, **question)["id"]
    return lambda: caller("message.await", id=id, wait=LONG)["reply"]["payload"]


def test_calls_and_plans_are_approved_or_refused_and_a_forgery_is_a_plain_question(
    page, watch, team
):
    ask(team.bob, "sandbank.approval", **EDIT)
    edit = ask(team.boss, "sandbank.approval", **EDIT)
    command = ask(team.boss, "sandbank.approval", tool="Bash", args={"command": "ls \u202e;rm"})
    plan = ask(team.boss, "sandbank.approval", tool="ExitPlanMode", args={"plan": "1. Look"})
    watch(team)
    button(page, "Questions").click()

    def open_question(text):
        page.keyboard.press("Escape")
        still_open = team.boss("message.questions")["questions"]
        expect(rows(page, "Questions")).to_have_count(len(still_open))
        rows(page, "Questions").filter(has_text=text).click()

    open_question("bob")
    expect(page.get_by_role("textbox", name="Answer")).to_be_visible()
    expect(button(page, "Approve")).to_have_count(0)

    open_question("to use Edit: a.py")
    expect(details(page).locator(".removed, .added")).to_have_text(["-one", "+two"])
    button(page, "Approve for the whole run").click()
    button(page, "Allow every call of Edit").click()
    assert edit() == {"approved": True, "always": True}

    open_question("to use Bash")
    expect(details(page)).to_contain_text("ls \\u{202e};rm")
    page.get_by_label("Reason").fill("Not that folder")
    button(page, "Refuse").click()
    assert command() == {"approved": False, "reason": "Not that folder"}

    open_question("its plan")
    expect(details(page)).to_contain_text("1. Look")
    expect(button(page, "Approve for the whole run")).to_have_count(0)
    button(page, "Approve").click()
    assert plan() == {"approved": True}
    expect(report(page)).to_contain_text("Approved the plan.")


def test_ask_user_takes_options_and_free_text(page, watch, team):
    def question(id, *labels, **more):
        options = [{"label": label, "description": "An option"} for label in labels]
        return {"id": id, "question": f"Which {id}?", "options": options, **more}

    questions = [question("db", "Postgres", "SQLite"), question("os", "Mac", "BSD", multiSelect=1)]
    answer = ask(team.boss, "sandbank.ask", questions=questions)
    watch(team)
    page.get_by_role("button", name="ann asks Which db?").click()
    page.get_by_label("Postgres").check()
    button(page, "Answer").click()
    expect(page.get_by_role("alert")).to_contain_text('"Which os?" has no answer yet')
    page.get_by_label("Another answer").first.fill("DuckDB")
    expect(page.get_by_label("Postgres")).not_to_be_checked()
    page.get_by_label("Mac").check()
    page.get_by_label("Another answer").last.fill("Linux")
    button(page, "Answer").click()
    assert answer() == {"answers": {"db": "DuckDB", "os": ["Mac", "Linux"]}}

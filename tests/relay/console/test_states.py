"""The console shows the state that the relay gives, and each action happens once."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import button, details, report, rows
from support.relay import RelayProcess, until
from support.wire import ADMIN, LONG, TOKENS, Team, payloads, request


def notice(page, text):
    return page.locator(".notices").get_by_role("button", name=text)


def state_of_message(page, text):
    return rows(page, "Messages").filter(has_text=text).first.locator(".state")


def settle(agent):
    agent("message.ack", ids=[message["id"] for message in agent.recv(lease=LONG)])


def test_each_recipient_of_a_broadcast_has_its_own_state(page, watch, team):
    cy, dee = team.add("cy"), team.add("dee")
    team.ann("message.broadcast", type="news", payload="for all")
    team.add("newcomer")
    settle(team.bob)
    watch(team)
    state = state_of_message(page, "for all")
    expect(state).to_have_text("2 of 3 pending")
    rows(page, "Messages").click()
    recipients = details(page).get_by_role("list", name="Recipients").get_by_role("listitem")

    def states():
        return sorted(text.partition("To the")[0] for text in recipients.all_text_contents())

    until(lambda: states() == ["bobacknowledged", "cypending", "deepending", "orchestratorunread"])
    settle(cy)
    settle(dee)
    team.boss("session.close")
    expect(page.get_by_role("status")).to_have_text("closed")
    expect(state).to_have_text("acknowledged")
    assert states()[-1] == "orchestratorunread"


def test_only_the_chosen_copy_of_a_broadcast_is_requeued_and_only_once(page, watch, team):
    team.add("cy"), team.add("dee")
    team.ann("message.broadcast", type="news", payload="for all")
    for name in ("cy", "dee"):
        team.boss("session.unregister", name=name)
    settle(team.bob)
    watch(team)
    expect(state_of_message(page, "for all")).to_have_text("2 of 3 dead")
    notice(page, "2 dead letters").click()
    rows(page, "Dead letters").first.click()
    details(page).get_by_label("Recipient").select_option("bob")
    button(page, "Requeue").click()
    expect(report(page)).to_contain_text("Requeued 1 letter.")
    expect(details(page)).to_contain_text("requeued")
    expect(notice(page, "1 dead letter")).to_be_visible()
    assert payloads(team.bob.recv()) == ["for all"]

    def let_another_operator_go_first(route):
        if "message.requeue" in route.request.post_data:
            team.admin("message.requeue", ids=[team.letters()[0]["id"]], to="ann")
        route.continue_()

    rows(page, "Dead letters").click()
    page.route("**/rpc", let_another_operator_go_first)
    button(page, "Requeue").click()
    expect(page.get_by_role("alert")).to_contain_text("already been requeued")
    button(page, "Messages").click()
    expect(state_of_message(page, "for all")).to_have_text("2 of 3 requeued")


def test_one_letter_for_an_ended_agent_does_not_block_the_others(page, watch, team):
    team.ann.send("bob", "stuck", ttl=1)
    team.bob.send("ann", "free", ttl=1)
    until(lambda: len(team.letters()) == 2)
    team.bob.send("ann", "unread")
    team.ann.send("bob", "left behind")
    team.bob("sandbox.complete")
    watch(team)
    button(page, "Dead letters").click()
    button(page, "Requeue all shown").click()
    button(page, "Really requeue them").click()
    expect(report(page)).to_contain_text("Requeued 1 letter. 1 letter could not be requeued. 'bob'")
    expect(rows(page, "Dead letters")).to_contain_text(["stuck"])

    rows(page, "Agents").last.click()
    details(page).get_by_label("Recipient").select_option("ann")
    button(page, "Move mail").click()
    expect(report(page)).to_contain_text("Moved 1 message to ann.")
    assert payloads(team.ann.recv()) == ["unread", "free", "left behind"]


def test_a_lapsed_lease_is_pending_again_in_the_open_details(page, watch, team):
    team.ann.send("bob", "slow")
    [message] = team.bob.recv(lease=LONG)
    watch(team)
    rows(page, "Messages").click()
    expect(state_of_message(page, "slow")).to_have_text("delivered")
    team.bob("message.extend", ids=[message["id"]], lease=1)
    expect(state_of_message(page, "slow")).to_have_text("pending")
    expect(details(page)).to_contain_text("Back in the inbox of bob")


def test_questions_leave_the_banner_when_nobody_waits_and_the_first_answer_stands(
    page, watch, team
):
    given_up, contested, _ = (
        team.ann.send("orchestrator", text, ask=True)["id"] for text in ("One?", "Two?", "Three?")
    )
    team.bob.send("orchestrator", "Four?", ask=True)
    watch(team)
    notice(page, "and 3 more").click()
    expect(rows(page, "Questions")).to_have_count(4)
    team.ann("message.abandon", id=given_up)
    team.bob("sandbox.complete")
    expect(rows(page, "Questions")).to_contain_text(["Two?", "Three?"])
    expect(rows(page, "Questions")).to_have_count(2)
    team.boss("message.reply", id=given_up, payload="too late")

    def let_another_operator_go_first(route):
        if "message.reply" in route.request.post_data:
            team.admin("message.reply", id=contested, payload="theirs")
        route.continue_()

    notice(page, "ann asks Two?").click()
    page.get_by_role("textbox", name="Answer").fill("mine")
    page.route("**/rpc", let_another_operator_go_first)
    button(page, "Answer").click()
    expect(page.get_by_role("alert")).to_contain_text("already answered")
    expect(details(page)).to_contain_text("theirs")
    button(page, "Messages").click()
    expect(state_of_message(page, "One?")).to_have_text("answered late")


def test_open_questions_alone_are_no_deadlock_and_a_stall_is_named(page, watch, team):
    team.ann.send("bob", ask=True)
    team.bob.send("ann", ask=True)
    settle(team.ann), settle(team.bob)
    watch(team)
    expect(rows(page, "Agents").locator(".state")).to_have_text(["running", "running"])
    expect(page.locator(".notice")).to_have_count(0)
    team.boss("session.report", idle=True)
    with team.ann.socket(push=False) as ann, team.bob.socket(push=False) as bob:
        for agent in (ann, bob):
            agent.begin("message.recv", wait=LONG, idle=1)
        expect(notice(page, "Stalled")).to_contain_text("ann waits for mail")
        expect(rows(page, "Agents").first).to_contain_text("stalled waiting for mail")


def test_a_new_agent_inherits_nothing_from_the_last_one_of_its_name(page, watch, team):
    team.bob("events.emit", type="prompt", data={"text": "The old prompt"})
    team.bob("events.emit", type="usage", data={"input_tokens": 5, "cost": 7})
    watch(team)
    rows(page, "Agents").last.click()
    expect(details(page)).to_contain_text("The old prompt")
    team.boss("session.unregister", name="bob")
    team.add("bob")("events.emit", type="usage", data={"input_tokens": 1, "cost": 1})
    for _ in range(2):
        expect(details(page)).to_contain_text("$1.00")
        expect(details(page)).not_to_contain_text("The old prompt")
        expect(page.get_by_role("banner")).to_contain_text("$8.00 spent")
        page.reload()
        rows(page, "Agents").last.click()


def test_a_closed_session_with_trimmed_history_explains_its_failure(page, tmp_path):
    summary = "Traceback:\n" + "  a frame\n" * 400 + "ValueError: the cause"
    with RelayProcess(tmp_path, **TOKENS, SANDBANK_MAX_HISTORY_EVENTS="20") as relay:
        Team(relay, "fine").boss("session.close")
        team = Team(relay, "ann")
        result = {"report": "line one\nline two"}
        kid = team.add("kid", parent="ann")
        kid("sandbox.complete", status="failure", summary=summary, result=result)
        team.boss("session.unregister", name="kid")
        team.ann.batch([request("events.emit", type="noise")] * 100)
        team.boss("session.close")
        until(lambda: team.admin("events.read").get("gap"))

        page.goto(f"{relay.url}/console#token={ADMIN}")
        expect(rows(page, "Sessions")).to_have_count(2)
        page.get_by_label("Filter by state").select_option("with failures")
        expect(rows(page, "Sessions")).to_have_text([re.compile(f"{team.id}closed1 agent2")])
        rows(page, "Sessions").click()
        expect(rows(page, "Agents")).to_contain_text(["cancelled", "failure ValueError: the cause"])
        notice(page, "kid failed").click()
        blocks = details(page).locator("pre")
        until(lambda: blocks.all_text_contents() == [summary, "report:\n  line one\n  line two"])
        page.go_back()
        expect(rows(page, "Sessions")).to_have_count(2)
        page.go_forward()
        expect(page.get_by_role("status")).to_have_text("closed")


def test_search_covers_whole_values_or_says_what_it_left_out(page, watch, team):
    long = {"path": "C:\\data", "text": "x" * 5000 + " needle"}
    team.ann.send("bob", long)
    team.ann.send("bob", "hay")
    for key, value in [("long", long), ("short", 1), ("removed", 2)]:
        team.ann("context.set", key=key, value=value)
    team.ann("context.delete", key="removed")
    watch(team)
    for tab, queries in [("Context", ["needle", "removed"]), ("Messages", ["C:\\data", "NEEDLE"])]:
        button(page, tab).click()
        for query in queries:
            page.get_by_label(f"Search {tab}").fill(query)
            wanted = "removeddeleted" if query == "removed" else "path"
            expect(rows(page, tab)).to_have_text([re.compile(wanted)])
    page.context.set_offline(True)
    page.get_by_role("searchbox").fill("needl")
    expect(page.get_by_role("main")).to_contain_text("Only the beginning of")
    expect(rows(page, "Agents").first).to_contain_text("unknown")


def test_steering_sends_once_and_keeps_what_is_typed_meanwhile(page, watch, team):
    watch(team)
    rows(page, "Agents").last.click()
    field = page.get_by_role("textbox", name="Steer")
    field.fill(" \n ")
    button(page, "Steer").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was sent")

    held = []
    page.route(
        "**/rpc",
        lambda route: (
            held.append(route) if "message.send" in route.request.post_data else route.continue_()
        ),
    )

    def send():
        button(page, "Steer").click()
        until(lambda: page.evaluate("1") and held)  # Playwright runs handlers only during a call.
        return held.pop()

    field.fill("Stop")
    lost = send()
    lost.fetch()
    lost.abort()
    expect(page.get_by_role("alert")).to_contain_text("may or may not")
    repeated = send()
    field.fill("Stop, and then")
    repeated.continue_()
    expect(report(page)).to_contain_text("Sent to bob.")
    expect(field).to_have_value(", and then")
    assert payloads(team.bob.recv()) == ["Stop"]

    button(page, "Cancel agent").dblclick()
    expect(button(page, "Really cancel it")).to_be_visible()
    assert team.agent("bob")["state"] == "running"


def test_a_failed_job_shows_each_error_and_is_retried(page, watch, team):
    id = team.boss("job.add", title="compile", maxAttempts=2)["id"]
    team.boss("job.add", title="link", after=[id])
    for attempt, worker in enumerate([team.ann, team.bob], 1):
        worker("job.claim", lease=LONG)
        worker("job.release", id=id, attempt=attempt, result={"error": f"cc:\nerror {attempt}"})
    watch(team)
    notice(page, "1 failed job").click()
    rows(page, "Jobs").click()
    attempts = [re.compile(r"ann gave it up.*error 1", re.S), re.compile(r"bob.*error 2", re.S)]
    expect(details(page).locator(".attempt")).to_have_text(attempts)
    button(page, "Retry job").click()
    expect(report(page)).to_contain_text("Reopened compile, and 1 job that it had cancelled.")
    expect(notice(page, "failed job")).to_have_count(0)
    page.get_by_label("Filter by state").select_option("")
    expect(rows(page, "Jobs")).to_contain_text(["compileready", "linkblocked"])
    job = team.ann("job.claim", lease=LONG)["job"]
    team.ann("job.finish", id=id, attempt=job["attempt"], result="built")
    expect(details(page)).to_contain_text("built")
    expect(rows(page, "Jobs")).to_contain_text(["success", "linkready"])


@pytest.mark.parametrize("width", [1500, 400])
def test_the_end_of_a_long_name_stays_in_sight(page, watch, team, width):
    team.add("a-very-long-name-" * 8 + "number-17")
    page.set_viewport_size({"width": width, "height": 800})
    watch(team)
    expect(rows(page, "Agents").last.get_by_text("ber-17", exact=True)).to_be_in_viewport(ratio=1)


def test_a_session_that_is_resumed_is_live_again(page, watch, team):
    watch(team)
    team.boss("session.close")
    expect(page.get_by_role("status")).to_have_text("closed")
    team.admin("session.create", reopen=True)
    team.admin("session.register", name="bob", sandboxId="box")
    expect(page.get_by_role("status")).to_have_text("live")
    expect(rows(page, "Agents").locator(".state")).to_have_text(["cancelled", "running"])


def test_a_session_whose_supervisor_has_died_is_not_live(page, watch, team):
    watch(team)
    team.boss("session.supervise", lostAfter=1)
    expect(page.get_by_role("status")).to_have_text("interrupted")
    expect(rows(page, "Agents")).to_contain_text(["interrupted", "interrupted"])

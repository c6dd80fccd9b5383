"""The console in a real browser, against a real relay."""

import re
import socket
import subprocess

import pytest
from playwright.sync_api import expect

from sandbank_agent.wire import TASK_REQUEST
from support.browser import button, details, rows
from support.embedded import embedded
from support.programs import require
from support.redis import RedisProcess
from support.relay import RelayProcess, until
from support.wire import ADMIN, LONG, TOKENS, VIEWER, Caller, Team, payloads, request

MARKUP = "<img src=x onerror=alert(1)><b>é😀"
PREFIXING_PROXY = """
defaults
  mode http
  timeout connect 5s
  timeout client 60s
  timeout server 60s
listen site
  bind fd@{fd}
  http-request deny unless {{ path_beg /team/ }}
  http-request replace-path /team(/.*) \\1
  server relay 127.0.0.1:{port}
"""


def dead_letter(team, payload):
    team.ann.send("bob", payload, ttl=1)
    until(team.letters)


def emit(agent, type, **data):
    agent("events.emit", type=type, data=data)


def test_signing_in_by_form_lasts_until_signing_out(page, team):
    page.goto(f"{team.relay.url}/console")
    page.get_by_label("Token").fill("not the token")
    button(page, "Sign in").click()
    expect(page.get_by_role("alert")).to_contain_text("not the admin or the viewer token")
    page.get_by_label("Token").fill(ADMIN)
    page.keyboard.press("Enter")
    page.get_by_label("Search sessions").fill(team.id)
    expect(rows(page, "Sessions")).to_have_count(1)
    rows(page, "Sessions").click()
    expect(rows(page, "Agents")).to_contain_text(["ann", "bob"])
    page.reload()
    expect(rows(page, "Agents")).to_have_count(2)
    expect(button(page, "Sessions")).to_be_visible()
    button(page, "Sign out").click()
    page.reload()
    expect(button(page, "Sign in")).to_be_visible()

    page.goto(f"{team.relay.url}/console#session={team.id}")
    expect(page.get_by_label("Session")).to_have_value(team.id)
    page.get_by_label("Token").fill(team.boss.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("live")
    expect(button(page, "Sessions")).to_have_count(0)
    team.boss("session.close")
    expect(page.get_by_role("status")).to_have_text("closed")
    expect(page.get_by_role("banner")).to_contain_text("0/2 running")


def test_an_address_signs_in_behind_a_prefix_and_its_token_goes_nowhere(
    page, watch, team, tmp_path
):
    fetched = []
    page.on("request", lambda sent: fetched.append(sent.url))
    config = tmp_path / "haproxy.cfg"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, site = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}/team"
        config.write_text(PREFIXING_PROXY.format(fd=fd, port=team.relay.port))
        with subprocess.Popen([require("haproxy"), "-db", "-f", config], pass_fds=[fd]) as proxy:
            try:
                watch(team, team.boss.token, site)
                assert page.url == f"{site}/console"
                page.goto(f"{site}/console/")
                expect(rows(page, "Agents")).to_have_count(2)
            finally:
                proxy.kill()
    assert all(url.startswith(site) for url in fetched)
    assert team.boss.token not in "".join(fetched) + team.relay.log.read_text()


def test_live_traffic_shows_work_cost_and_waits_and_consumes_nothing(page, watch, team):
    watch(team)
    team.ann.send("bob", "first")
    team.ann("context.set", key="plan", value="small steps")
    team.boss("job.add", title="compile")
    team.bob("job.claim", lease=LONG)
    expect(rows(page, "Agents").last).to_contain_text("claimed compile")
    emit(team.ann, "usage", input_tokens=1000, output_tokens=500, cost=0.25)
    emit(team.bob, "usage", input_tokens=100, output_tokens=0, cost=None)
    emit(team.ann, "tool-call", call="1", name="Bash", args={"command": "make test"})
    expect(rows(page, "Messages")).to_contain_text(["first"])
    expect(rows(page, "Agents").first).to_have_text(re.compile(r"1\.5K\$0\.25.*Bash: make test"))
    expect(page.get_by_role("banner")).to_contain_text("≥ $0.25 spent")
    emit(team.ann, "tool-result", call="1", name="Bash", outcome="failed", duration_ms=1500)
    team.ann("lock.acquire", name="src")
    with team.ann.socket(push=False) as ann, team.bob.socket(push=False) as bob:
        for asker, other in [(ann, "bob"), (bob, "ann")]:
            asker.begin("message.await", id=asker.send(other, ask=True)["id"], wait=LONG)
        for tab, label, text in [
            ("Activity", "Activity", "make test1.5 sfailed"),
            ("Context", "Context", "plansmall stepsann"),
            ("Jobs", "Jobs", "compileclaimedbob"),
            ("Waits and locks", "Locks", "srcann"),
            ("Waits and locks", "Waits", "annfor bob to answer note"),
        ]:
            button(page, tab).click()
            expect(rows(page, label)).to_contain_text([text])
        expect(page.get_by_role("button", name="Circle of waits")).to_contain_text("ann → bob")
    assert payloads(team.bob.recv()) == ["first", None]


def test_one_message_is_found_by_keyboard_with_its_life_and_whole_payload(page, watch, team):
    team.ann.send("bob", {"note": "Needle (1)", "long": "x" * 5000, "last": 2**70 + 1})
    [message] = team.bob.recv(lease=LONG)
    team.bob("message.nack", ids=[message["id"]])
    team.bob.recv(lease=LONG, wait=LONG)
    team.bob("message.ack", ids=[message["id"]])
    team.bob.batch([request("message.send", to="ann", type="hay")] * 200)
    watch(team)
    page.keyboard.press("/")
    page.keyboard.type("needle (")
    expect(rows(page, "Messages")).to_have_count(1)
    for key in ["Tab", "Tab", "Tab", "ArrowDown", "Enter"]:
        page.keyboard.press(key)
    life = ["Sent by ann", "Delivered to bob", "attempt 2", "Acknowledged by bob"]
    expect(details(page).get_by_role("listitem")).to_contain_text(life)
    expect(details(page)).to_contain_text(f'"last": {2**70 + 1}')
    page.keyboard.press("Escape")
    expect(details(page)).to_be_hidden()
    expect(page.get_by_role("listbox", name="Messages")).to_be_focused()


@pytest.fixture
def two_nodes(tmp_path):
    with (
        RedisProcess(tmp_path) as redis,
        embedded(tmp_path, redis.url) as near,
        embedded(tmp_path, redis.url) as far,
    ):
        yield near, far


def test_an_admin_requeues_answers_steers_and_cancels_from_another_node(two_nodes, page, watch):
    near, far = two_nodes
    team = Team(near, "ann", "bob")
    dead_letter(team, "try again")
    team.ann("message.send", to="orchestrator", type=TASK_REQUEST, ask=True)  # not for a person
    question = team.ann.send("orchestrator", "May I?", ask=True)["id"]
    watch(team, url=far.url)
    button(page, "Dead letters").click()
    rows(page, "Dead letters").click()
    button(page, "Requeue").click()
    expect(rows(page, "Dead letters")).to_have_count(0)
    assert payloads(team.bob.recv()) == ["try again"]

    page.get_by_role("button", name="ann asks").click()
    page.get_by_role("textbox", name="Answer").fill("Yes")
    button(page, "Answer").click()
    assert team.ann("message.await", id=question, wait=LONG)["reply"]["payload"] == "Yes"
    expect(page.get_by_role("button", name="ann asks")).to_be_hidden()

    rows(page, "Agents").last.click()
    page.get_by_role("textbox", name="Steer").fill("Stop at 12")
    button(page, "Steer").click()
    [steer] = team.bob.recv(wait=LONG)
    assert (steer["priority"], steer["payload"]) == ("steer", "Stop at 12")
    button(page, "Cancel agent").click()
    assert team.agent("bob")["state"] == "running"
    button(page, "Really cancel it").click()
    completion = team.boss("sandbox.wait", name="bob", wait=LONG)["completion"]
    assert (completion["status"], completion["reason"]) == ("cancelled", "cancelled")


def test_a_viewer_is_offered_no_change(page, watch, team):
    dead_letter(team, "lost")
    team.ann.send("orchestrator", "May I?", ask=True)
    before = team.admin("events.read")["cursor"]
    watch(team, VIEWER)
    expect(page.get_by_text("read-only")).to_be_visible()
    button(page, "Dead letters").click()
    changes = page.get_by_role("button", name=re.compile("^(Requeue|Answer|Steer|Cancel)"))
    for opener, shown in [
        (rows(page, "Dead letters"), "lost"),
        (page.get_by_role("button", name="ann asks"), "May I?"),
        (rows(page, "Agents").first, "What it was told"),
    ]:
        opener.click()
        expect(details(page)).to_contain_text(shown)
        expect(changes).to_have_count(0)
    assert team.admin("events.read")["cursor"] == before


def test_a_closed_session_still_shows_how_its_agents_ended(page, team):
    team.ann("sandbox.complete", summary="All done")
    team.boss("session.close")
    page.goto(f"{team.relay.url}/console#token={ADMIN}&session={team.id}")
    expect(page.get_by_role("status")).to_have_text("closed")
    expect(rows(page, "Agents")).to_contain_text(["success All done", "cancelled"])


def test_markup_and_odd_activity_stay_text(page, watch, team):
    team.id = MARKUP
    admin = team.admin = Caller(team.relay, MARKUP.encode(), ADMIN)
    admin("session.create")
    admin("session.register", name=MARKUP, sandboxId="box")
    agent = Caller(team.relay, MARKUP.encode(), ADMIN, MARKUP.encode())
    agent("message.send", to=MARKUP, type=MARKUP, payload=MARKUP)
    agent("context.set", key=MARKUP, value=MARKUP)
    agent("job.add", title=MARKUP)
    agent("lock.acquire", name=MARKUP)
    element = {"tag": "img", "props": {}, "children": []}
    odd = dict.fromkeys(["name", "text", "cost", "call", "outcome", "reason"], element)
    for type in ["usage", "tool-call", "tool-result", "text", "start"]:
        agent.batch([request("events.emit", type=type, data=data) for data in [None, 1, odd]])
    watch(team)
    for key, label in zip(
        "112345", ["Agents", "Messages", "Activity", "Context", "Locks", "Jobs"], strict=True
    ):
        page.keyboard.press(key)
        expect(rows(page, label).last).to_contain_text(MARKUP)
        rows(page, label).last.click()
        expect(details(page)).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
    policy = page.request.get(page.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_it_resumes_after_a_restart_and_marks_what_it_missed(page, watch, tmp_path):
    with RelayProcess(tmp_path, **TOKENS, SANDBANK_MAX_HISTORY_EVENTS="50") as relay:
        team = Team(relay, "ann", "bob")
        team.ann.send("bob", "before")
        watch(team)
        relay.kill()
        expect(page.get_by_role("status")).to_have_text("reconnecting")
        relay.start()
        team.ann.send("bob", "after")
        expect(rows(page, "Messages")).to_have_text([re.compile("before"), re.compile("after")])
        expect(page.get_by_role("status")).to_have_text("live")

        page.context.set_offline(True)
        team.ann("context.set", key="ends the poll that is under way")
        expect(page.get_by_role("status")).to_have_text("reconnecting")
        team.ann.batch([request("events.emit", type="noise")] * 1000)
        team.ann.send("bob", "later")
        until(lambda: team.admin("events.read").get("gap"))
        page.context.set_offline(False)
        expect(rows(page, "Messages")).to_contain_text(["before", "after", "Gap", "later"])
        expect(page.get_by_role("banner")).to_contain_text("≥")


@pytest.mark.slow
def test_past_its_memory_bound_the_page_lets_go_of_the_oldest_and_says_so(page, watch, team):
    sends = [request("message.send", to="bob", type="big", payload="x" * 2000)] * 999
    team.ann.send("bob", "oldest")
    for _ in range(25):
        team.bob.batch([*sends, request("message.recv", limit=1000)])
    team.ann.send("bob", "newest")
    watch(team)
    expect(rows(page, "Messages").last).to_contain_text("newest")
    page.get_by_label("Search messages").fill("oldest")
    expect(rows(page, "Messages")).to_have_text(
        ["Gap: this page has dropped older events to save memory"]
    )


def test_of_100_000_events_any_is_in_reach_and_few_are_drawn(page, watch, team):
    names = [f"w{number}" for number in range(10)]
    for name in names:
        team.add(name)
    sends = [
        request("message.send", to=names[n % 10], type="n", payload=f"<{n}>") for n in range(99_988)
    ]
    for start in range(0, len(sends), 1000):
        team.ann.batch(sends[start : start + 1000])
    watch(team)
    expect(page.get_by_text("99,988 messages")).to_be_visible()
    expect(rows(page, "Messages").last).to_contain_text("<99987>")
    assert page.locator("*").count() < 2000
    page.get_by_role("listbox", name="Messages").press("Home")
    expect(rows(page, "Messages").first).to_contain_text("<0>")
    page.get_by_role("listbox", name="Messages").evaluate("list => list.scrollTop = 30 * 50000")
    expect(page.get_by_text("<50001>")).to_be_in_viewport()
    page.get_by_label("Search messages").fill("<31415>")
    expect(rows(page, "Messages")).to_have_text([re.compile("ann → w5")])

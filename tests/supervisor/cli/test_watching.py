"""The commands that look into real runs."""

import json
import os
import pty
import re
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from sandbank_agent import Client, Forbidden, Unauthorized
from sandbank_supervisor.cli.watch import logs, steer
from sandbank_supervisor.runs import Run
from support.command import Sandbank, finish
from support.embedded import embedded, patched
from support.redis import RedisProcess
from support.relay import DIRECT, LONG_TIMEOUTS, RelayProcess, until
from support.wire import ADMIN, LONG, Team, payloads

ESCAPE = "\x1b]0;owned\x07\x9b2J"
TALKER = f"""
from sandbank_agent import Client
with Client() as agent:
    print({ESCAPE!a}, "said", end="")
    agent.context.set("plan", {ESCAPE!a})
    agent.call("events.emit", type="usage", data={{"input_tokens": 1200, "cost": 1.5}})
    agent.call("events.emit", type="usage", data={{"input_tokens": "many"}})
    agent.call("events.emit", type="session.cancel")
    agent.send("orchestrator", "note", {ESCAPE!a})
    agent.complete("success", {ESCAPE!a})
"""


def text_of(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def rows(result):
    return [json.loads(line) for line in text_of(result).splitlines()]


def id_of(sandbank):
    return next(sandbank.home.glob("runs/*")).name


@contextmanager
def started(sandbank, *arguments, **options):
    with sandbank.start(*arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(stream, text):
    lines = []
    while text not in (line := stream.readline()):
        assert line, f"no {text!r} in {lines}"
        lines.append(line)
    return [*lines, line]


def client_at(address):
    parts = urlsplit(address)
    login = {key: value for key, [value] in parse_qs(parts.fragment).items()}
    return Client(f"http://{parts.netloc}", session_id=login["session"], token=login["token"])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    sandbank = Sandbank(tmp_path_factory.mktemp("finished"))
    (sandbank.folder / "talker.py").write_text(TALKER)
    (sandbank.folder / "team.toml").write_text(
        'providers = ["local"]\nagents.Talker.command = "python talker.py"'
    )
    result = sandbank("run")
    assert result.returncode == 0, result.stderr
    assert re.search(rf"Console: http://[\d.:]+/console#session={id_of(sandbank)} ", result.stderr)
    assert "token=" not in result.stderr
    with closing(sqlite3.connect(next(sandbank.home.glob("runs/*/relay.db")))) as store, store:
        store.execute("UPDATE sessions SET used = used - 365 * 86400000")  # Long expired.
    return sandbank


def test_commands_and_a_console_read_an_expired_run_at_once_and_cannot_change_it(
    finished, tmp_path
):
    def state():
        return {p: (p.stat().st_mtime_ns, p.stat().st_size) for p in finished.home.rglob("*")}

    before, env = state(), {"SANDBANK_SESSION_TTL": "0.001", "TMPDIR": str(tmp_path)}
    commands = (["agents"], ["context"], ["dead", "list"], ["logs"], ["tail", "-f", "--type=note"])
    with started(finished, "console", env=env) as console:
        address = console.stdout.readline().strip()
        [agent], [entry], [letter], [line], [event] = (
            rows(finished.here(*command, "20", "--json", env=env)) for command in commands
        )
        with DIRECT.open(address) as page, client_at(address) as client:
            assert page.headers.get_content_type() == "text/html"
            assert client.context.get("plan") == ESCAPE
            with pytest.raises(Forbidden):
                client.context.set("plan", 1)
        console.terminate()
        assert "Traceback" not in finish(console).stderr

    assert (agent["name"], agent["status"], agent["summary"]) == ("Talker", "success", ESCAPE)
    assert (agent["tokens"], agent["cost"]) == (1200, 1.5)
    assert (entry["key"], entry["changedBy"], entry["value"]) == ("plan", "Talker", ESCAPE)
    assert (letter["inbox"], letter["message"]["payload"]) == ("orchestrator", ESCAPE)
    assert line == {"agent": "Talker", "line": f"{ESCAPE} said"}
    assert (event["kind"], event["data"]["payload"]) == ("message.sent", ESCAPE)
    assert state() == before
    assert not list(tmp_path.iterdir())


def test_escape_sequences_stay_text(finished):
    commands = (["agents"], ["context"], ["dead", "list"], ["logs"], ["tail"], ["tail", "--json"])
    for command in commands:
        text = text_of(finished.here(*command))
        assert "owned" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["send", "20", "Talker", "hi"], "has ended, so it can only be read"),
        (["jobs", "retry", "20", "1"], "Start a new run"),
        (["cancel", ""], "id is empty"),
        (["tail", "nope"], "No session begins with 'nope'"),
        (["logs", "20", "../x"], "The run's agents are: Talker"),
    ],
)
def test_refusals_say_why(finished, arguments, problem):
    result = finished.here(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert problem in result.stderr


def test_logs_names_an_agent_whose_folder_has_another_name(sandbank, team):
    team('agents."my agent".command = "echo hi"')
    sandbank.here("run")
    assert text_of(sandbank.here("logs")) == "my agent | hi\n"
    assert sandbank.here("logs", "20", "other").stderr.endswith("agents are: my agent\n")


def test_logs_follows_a_log_that_rotates_at_any_moment(sandbank, team, monkeypatch):
    team('agents.a.command = "echo 1"')
    sandbank.here("run")
    [log] = sandbank.home.glob("runs/*/agents/a/output.log")
    older, real_open = log.with_name("output.log.1"), Path.open
    # The log rotates just before it is opened, and then in the pause between two reads.
    before_opening, in_pauses = ["2\n"], ["4\n"]

    def rotate(text):
        log.replace(older)
        log.write_text(text)

    def rotate_and_open(path, mode="r", *more, **options):
        if (path, mode) == (log, "rb") and before_opening:
            rotate(before_opening.pop())
        return real_open(path, mode, *more, **options)

    def write_and_rotate(_):
        with log.open("a") as file:
            file.write("3\n")
        rotate(in_pauses.pop())

    monkeypatch.setattr(Path, "open", rotate_and_open)
    monkeypatch.setattr(logs, "rest", write_and_rotate)
    monkeypatch.setattr(Run, "live", property(lambda _: bool(in_pauses)))
    assert text_of(sandbank.here("logs", "a", "--follow")).split() == ["1", "2", "3", "4"]
    assert not before_opening


def test_attach_ends_quietly_when_its_reader_has_gone(sandbank, team):
    team('agents.a.command = "sandbank-agent complete failure $(printf %020000d 0)"')
    sandbank.here("run")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as unread:
        done = finish(sandbank.start("attach", stdout=unread))
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, "")


def test_fetching_artifacts_into_their_own_folder_keeps_them(sandbank, team):
    team('agents.a = { command = "echo work > out", artifacts = ["out"] }')
    sandbank.here("run")
    [kept] = sandbank.home.glob("runs/*/artifacts/**/out")
    text_of(sandbank.here("artifacts", "--to", next(sandbank.home.glob("runs/*/artifacts"))))
    assert kept.read_text() == "work\n"


def test_a_filter_that_fits_nothing_says_so(finished):
    result = finished.here("tail", "--kind", "mesage")
    assert (text_of(result), result.stderr) == ("", "No event matches these filters.\n")


def test_a_run_is_followed_to_its_cancellation_or_until_the_pipe_closes(sandbank, live_run):
    with (
        started(sandbank, "tail", "--follow", "--kind", "agent.completed") as quiet,
        started(sandbank, "tail", "--follow", "--json") as tail,
        started(sandbank, "logs", "--follow") as logs,
    ):
        assert "quick" in quiet.stdout.readline()
        quiet.stdout.close()
        assert (quiet.wait(20), quiet.stderr.read()) == (0, "")

        assert logs.stdout.readline() == "quick | finished\n"
        read_until(tail.stdout, "agent.completed")
        [sent] = rows(
            sandbank.here("send", "20", "slow", "hint", '{"n": 1e400}', "--steer", "--json")
        )
        line = read_until(tail.stdout, '"hint"')[-1]
        assert '"payload":{"n":1E+400}' in line
        assert json.loads(line)["data"].items() >= {**sent, "priority": "steer"}.items()

        assert sandbank.here("cancel", id_of(sandbank)).returncode == 0
        assert not list(sandbank.home.glob("runs/*/token"))
        assert json.loads(tail.stdout.readlines()[-1])["kind"] == "session.closed"
        assert (tail.wait(20), logs.wait(20)) == (0, 0)
    run = finish(live_run)
    assert run.returncode == 1
    assert "slow: cancelled" in run.stderr


def test_a_cancelled_agent_ends_without_grace_and_a_killed_run_can_be_read(sandbank, team):
    team("""
        agents.stubborn = {command = "echo $$; exec sleep 600", restarts = 3}
        agents.other.command = "sleep 600"
    """)
    with sandbank.killed_afterwards():
        log = sandbank.written("stubborn/output.log")
        pid = int(until(log.read_text))
        assert (
            text_of(sandbank.here("cancel", "20", "stubborn")) == "Agent stubborn is cancelled.\n"
        )
        until(lambda: not Path(f"/proc/{pid}").exists())
        assert "still running" not in log.read_text()
        statuses = {row["name"]: row["status"] for row in rows(sandbank.here("agents", "--json"))}
        assert statuses == {"stubborn": "cancelled", "other": None}
    states = {row["name"]: row["state"] for row in rows(sandbank.here("agents", "--json"))}
    assert states == {"stubborn": "completed", "other": "interrupted"}
    refusal = sandbank.here("jobs", "retry", "20", "1").stderr
    assert f"sandbank run --resume {id_of(sandbank)}" in refusal


def test_cancel_gives_the_status_of_an_agent_that_ends_at_that_moment(sandbank, team, monkeypatch):
    command = "touch started; until [ -e go ]; do sleep 0.05; done"
    team(f'agents.first.command = "{command}"\nagents.last.command = "{command}"')
    mark_cancelled = steer._mark_cancelled

    def let_it_end_first(client, name):
        marker.with_name("go").touch()
        if name == "first":
            client.wait_for(name)
        else:  # The whole run ends with this agent.
            assert run.wait(60) == 0
        mark_cancelled(client, name)

    monkeypatch.setattr(steer, "_mark_cancelled", let_it_end_first)
    with sandbank.killed_afterwards() as run:
        for name in ("first", "last"):
            marker = sandbank.written(f"{name}/files/started")
            said = text_of(sandbank.here("cancel", "20", name))
            assert said == f"Agent {name} had already ended: success.\n"


def test_a_terminal_gets_an_address_that_opens_only_this_run(sandbank, team):
    team('agents.slow.command = "sleep 600"')
    screen, terminal = pty.openpty()
    with (
        embedded(sandbank.folder, f"sqlite:///{sandbank.home.parent}/relay.db") as relay,
        open(screen) as shown,
        started(
            sandbank,
            *("run", "--relay", relay.url),
            env={"SANDBANK_ADMIN_TOKEN": ADMIN, "CI": "", "TERM": "dumb"},
            stderr=terminal,
        ),
    ):
        os.close(terminal)
        address = re.search(r"http\S+", read_until(shown, "Console: ")[-1])[0]
        assert text_of(sandbank.here("console")) == f"{address}\n"
        assert next(sandbank.home.glob("runs/*/token")).stat().st_mode & 0o777 == 0o600
        with client_at(address) as client:
            until(client.agents)
            with pytest.raises((Forbidden, Unauthorized)):
                client.call("ops.sessions")


@pytest.fixture
def served(sandbank):
    """A plain `sandbank serve` with the session `alpha`, and that session's orchestrator."""
    sandbank.home.mkdir()
    with RelayProcess(sandbank.home, SANDBANK_MAX_HISTORY_EVENTS="20") as relay:
        relay.token = (sandbank.home / "admin-token").read_text().strip()
        with Client(relay.url, session_id="alpha", token=relay.token, transport="http") as client:
            client.call("session.create")
            for name in ("ann", "bob"):
                client.call("session.register", name=name, sandboxId=name)
            yield relay, client


def test_a_tail_rides_out_a_restart_and_marks_a_gap(sandbank, served):
    relay, client = served
    with started(sandbank, "tail", "al", "--follow", "--agent", "bob") as tail:
        assert "agent.registered" in tail.stdout.readline()
        relay.kill()
        read_until(tail.stderr, "Waiting for the relay")
        tail.send_signal(signal.SIGSTOP)
        relay.start()
        for number in range(30):
            client.send("ann", "noise", number)
        client.send("bob", "last")
        tail.send_signal(signal.SIGCONT)
        gap, last = read_until(tail.stdout, "last")
        assert gap.startswith("--- gap")
        assert "orchestrator  -> bob" in last
        client.call("session.close")
        assert tail.wait(20) == 0


def test_one_node_shows_and_requeues_what_happens_on_another(sandbank, tmp_path):
    with (
        patched(LONG_TIMEOUTS),
        RedisProcess(tmp_path) as redis,
        embedded(tmp_path, redis.url) as near,
        embedded(tmp_path, redis.url) as far,
    ):

        def run(*arguments):
            return sandbank.here(
                *arguments, "--relay", far.url, env={"SANDBANK_ADMIN_TOKEN": ADMIN}
            )

        team = Team(near, "ann", "bob", "cy", "dee")
        team.cy("events.emit", type="tool-call", data={"name": "Bash", "args": {"command": "make"}})
        team.cy("events.emit", type="usage", data={"output_tokens": 1500})
        team.dee.send("cy", 7, ttl=1)
        [letter] = until(team.letters)
        with team.ann.socket(push=False) as one, team.bob.socket(push=False) as other:
            for asker, asked in [(one, "bob"), (other, "ann")]:
                asker.begin("message.await", id=asker.send(asked, ask=True)["id"], wait=LONG)
            # The far node learns of the waits later.
            table = until(lambda: "deadlocked" in (text := text_of(run("agents"))) and text)
            _, ann, _, cy, dee = table.splitlines()
        assert "deadlocked" in ann and dee.endswith("sent note to cy")
        assert "1,500" in cy and cy.endswith('Bash {"command":"make"}')

        assert "no dead letter '0'" in run("dead", "requeue", team.id, letter["id"], "0").stderr
        result = run("dead", "requeue", team.id, "--all", "--to", "dee", "--json")
        assert rows(result) == [{"requeued": letter["id"]}]
        assert payloads(team.dee.recv(wait=LONG)) == [7]


def test_sessions_are_found_on_a_relay_and_a_prefix_must_be_unique(sandbank, served, tmp_path):
    relay, client = served
    with Client(relay.url, session_id="alps", token=relay.token, transport="http") as other:
        other.call("session.create")
    elsewhere = {"SANDBANK_HOME": str(tmp_path / "other"), "SANDBANK_ADMIN_TOKEN": relay.token}

    listed = rows(sandbank.here("sessions", "--json", "--relay", relay.url, env=elsewhere))
    assert [(row["sessionId"], row["agents"]) for row in listed] == [("alpha", 2), ("alps", 0)]
    assert "2 sessions begin with 'alp'" in sandbank.here("cancel", "alp").stderr
    assert text_of(sandbank.here("console", "alph")) == f"{relay.url}/console#session=alpha\n"
    assert sandbank.here("cancel", "alph").returncode == 0
    assert [agent.status for agent in client.agents()] == ["cancelled", "cancelled"]

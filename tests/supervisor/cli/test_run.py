import json
import os
import pty
import re
import signal
import sysconfig
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from sandbank_supervisor.specs.team import load_team
from support.command import finish

NOISY = "\x1b[2J\x1b]0;title\x07\x9b31m[bold red]plain[/] :smile: \u202e\rover\nlead: success"


def by_name(run):
    return {agent["name"]: agent for agent in json.loads(run.stdout)["agents"]}


def write_noisy_team(sandbank, team):
    (sandbank.folder / "noisy.py").write_text(
        "from sandbank_agent import Client\n"
        "with Client() as agent:\n"
        "    agent.send('orchestrator', '[/oops]')\n"
        f"    agent.complete('[/odd]', {NOISY!r}, {NOISY!r})\n"
    )
    team('agents.noisy.command = "python3 noisy.py"')


def test_json_has_each_agents_result_files_and_log(sandbank, team):
    team("""
        context.greeting = { text = "héllo" }
        [agents.reader]
        command = 'sandbank-agent context get greeting | sandbank-agent complete --result -'
        [agents.writer]
        command = 'echo "$MODE $SANDBANK_REPLICA $PASSED $NOT_PASSED." | tee made.txt'
        replicas = 2
        env = { MODE = "fast" }
        pass_env = ["PASSED"]
        [agents.helper]
        command = "sleep 600"
        daemon = true
    """)
    run = sandbank("run", "team.toml", "--json", env={"PASSED": "yes", "NOT_PASSED": "no"})
    agents = by_name(run)
    assert run.returncode == 0, run.stderr
    assert list(json.loads(run.stdout)) == ["sessionId", "agents", "jobs", "work"]
    assert list(agents) == ["reader", "writer-1", "writer-2", "helper"]
    assert (
        " ".join(agents["reader"]) == "name status summary result files log parent sync_error usage"
    )
    assert agents["reader"]["result"] == {"text": "héllo"}
    assert "fast 1 yes ." in agents["writer-1"]["summary"]
    assert agents["helper"]["status"] == "cancelled"
    assert Path(agents["writer-2"]["files"], "made.txt").read_text() == "fast 2 yes .\n"
    assert "fast 2 yes ." in Path(agents["writer-2"]["log"]).read_text()
    assert not (sandbank.folder / "made.txt").exists()
    assert "isolates nothing" in run.stderr


def test_json_survives_a_huge_number_closed_input_and_progress_that_nobody_reads(sandbank, team):
    team("""agents.a.command = '''sandbank-agent complete --result '[-1e400, "Infinity"]' '''""")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as unread:
        run = finish(sandbank.start("run", "--json", stderr=unread, preexec_fn=lambda: os.close(0)))
    assert run.returncode == 0
    printed = json.loads(run.stdout, parse_constant=pytest.fail)
    assert printed["agents"][0]["result"] == [float("-inf"), "Infinity"]


def test_the_summary_says_that_a_status_of_ones_own_is_not_success(sandbank, team):
    team("""agents.a.command = "sandbank-agent complete 'All done'" """)
    run = sandbank("run")
    assert run.returncode == 1
    assert "The status 'All done' is not 'success', so it counts as a failure." in run.stdout


def test_a_variable_in_env_is_passed_as_written_with_a_warning(sandbank, team):
    team("""agents.a = { command = 'echo "$KEY"', env = { KEY = "${MY_KEY}", PRICE = "$5" } }""")
    run = sandbank("run", env={"MY_KEY": "made-up"})
    (warning,) = (line for line in run.stderr.splitlines() if "warning:" in line)
    assert warning.startswith("team.toml:2: agents.a.env.KEY: warning: ${MY_KEY} is not expanded")
    assert warning.endswith('pass_env = ["MY_KEY"], or list an API key in `secrets`')
    assert (run.returncode, "made-up" in run.stdout) == (0, False)


def test_a_variable_in_the_env_of_prepare_or_a_service_gets_the_warning_too(sandbank, team, caplog):
    team("""
        prepare = { command = "true", env = { INDEX = "${INDEX}" } }
        services.db = { command = "db", port = 5432, env = { KEY = "${KEY}" } }
        agents.a = { command = "true", services = ["db"] }
    """)
    load_team(sandbank.folder / "team.toml")
    assert "team.toml:3: prepare.env.INDEX: warning: ${INDEX} is not expanded" in caplog.text
    assert "team.toml:4: services.db.env.KEY: warning: ${KEY} is not expanded" in caplog.text


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('services.db = {command = "db", port = 5432, image.dokcer = "db"}', "mean 'docker'"),
        ("agents.a.policy.allowed_tools = ['']", "this cannot be empty"),
        ('agents.a.result_schema = {"$schema" = 7}', "not a valid JSON Schema"),
        ('agents.a.result_schema = {"$id" = []}', "not a valid JSON Schema"),
        ('agents.a.result_schema.items = {"$ref" = "#/$defs/typo"}', "leads nowhere"),
    ],
)
def test_a_value_that_could_only_fail_later_is_refused(sandbank, team, line, complaint):
    team(f'agents.a.command = "true"\n{line}')
    done = sandbank.here("run")
    assert done.returncode == 2 and complaint in done.stderr


def test_a_failure_gives_1_with_its_output_its_log_and_unread_mail(sandbank, team):
    team("""
        agents.good.command = "sandbank-agent send orchestrator note 1"
        agents.bad = { command = "echo it broke >&2; exit 3", restarts = 1 }
    """)
    run = sandbank("run", "team.toml")
    assert run.returncode == 1
    assert "good: success (sent 1, received 0)" in run.stdout
    assert re.search(r"bad: failure \(.*1 restart\)\n.*status 3(.|\n)*it broke", run.stdout)
    assert "it broke" in Path(re.search(r"Log: (.*)", run.stdout)[1]).read_text()
    assert "nobody acknowledged:\n    1 of type note from good to orchestrator" in run.stdout
    assert Path(re.search(r"logs stay in (.*)", run.stdout)[1]).is_relative_to(sandbank.home)
    assert "bad: restarting" in run.stderr
    assert "\x1b" not in run.stdout + run.stderr


def test_a_bad_team_file_gives_2_before_anything_starts(sandbank, team):
    team('[agents.a]\ncommand = "true"\n"\\u001b[2Jrestarts" = 1')
    run = sandbank("run", "team.toml", "--json")
    assert (run.returncode, run.stdout) == (2, "")
    assert run.stderr.startswith("team.toml:")
    assert run.stderr.endswith("'\\x1b[2Jrestarts': unknown key. Did you mean 'restarts'?\n")
    assert not sandbank.home.exists()


def test_a_missing_team_file_points_to_init(sandbank):
    run = sandbank("run")
    assert run.returncode == 2
    assert "sandbank init" in run.stderr


def test_it_says_why_a_provider_is_passed_over_and_never_takes_an_unlisted_one(sandbank, team):
    (sandbank.folder / "sh").symlink_to("/bin/sh")
    no_bwrap = {"PATH": f"{sysconfig.get_path('scripts')}:{sandbank.folder}"}
    team('agents.a.command = "exit 0"', providers='["bubblewrap", "local"]')
    run = sandbank("run", env=no_bwrap)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.match(r"Not using bubblewrap: .+\nProvider: local \(isolates nothing", run.stderr)

    team('agents.a.command = "exit 0"', providers='["bubblewrap"]')
    run = sandbank("run", env=no_bwrap)
    assert (run.returncode, run.stdout) == (1, "")
    assert "bubblewrap: " in run.stderr
    assert "Traceback" not in run.stderr


def test_a_data_folder_that_cannot_be_made_is_named(sandbank, team):
    team('agents.a.command = "true"')
    sandbank.home.write_text("a file")
    run = sandbank("run")
    assert run.returncode == 1
    assert str(sandbank.home) in run.stderr
    assert "Traceback" not in run.stderr


SIGNALLED_TWICE = """
import signal
from sandbank_supervisor import Session
from sandbank_supervisor.cli import team_run

team_run._SECONDS_BEFORE_FORCE = 600
wait_all, suspend = Session.wait_all, Session.suspend

async def signal_and_wait(session):
    await session.wait_for("quick")
    signal.raise_signal({number})
    await wait_all(session)

async def signal_and_suspend(session):
    signal.raise_signal({number})
    await suspend(session)

Session.wait_all, Session.suspend = signal_and_wait, signal_and_suspend
"""
"""The second signal comes as the run is closing, as when `make` and the terminal both send it."""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_comes_twice_ends_the_run_with_a_report(sandbank, team, number):
    team('agents.quick.command = "true"\nagents.slow.command = "sleep 600"')
    run = finish(sandbank.start("run", "--json", first=SIGNALLED_TWICE.format(number=int(number))))
    statuses = {name: agent["status"] for name, agent in by_name(run).items()}
    assert (run.returncode, statuses) == (1, {"quick": "success", "slow": "cancelled"})
    assert "Stopped by a signal" in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_what_agents_write_stays_text(sandbank, team, encoding):
    write_noisy_team(sandbank, team)
    run = sandbank("run", env={"PYTHONIOENCODING": encoding})
    assert "noisy: [/odd] (" in run.stdout
    assert (
        "    \\x1b[2J\\x1b]0;title\\x07\\x9b31m[bold red]plain[/] :smile: \\u202e\\rover\n"
        "    lead: success\n"
    ) in run.stdout
    assert "of type [/oops]" in run.stdout
    assert (run.stdout + run.stderr).replace("\n", "").isprintable()

    run = sandbank("run", "--json", env={"PYTHONIOENCODING": encoding})
    assert by_name(run)["noisy"]["result"] == NOISY
    assert run.stdout.removesuffix("\n").isprintable()


def test_a_terminal_gets_a_live_table_and_then_the_summary(sandbank, team):
    team('agents."[blink]w".command = "sandbank-agent send orchestrator hi; sleep 600"')
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    process = sandbank.start("run", stdout=device, stderr=device, env={"TERM": "xterm"})
    os.close(device)
    shown = b""

    def text():
        return re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode(errors="replace"))

    try:
        while not re.search(r"Received +Doing\s+\[blink]w +running +0 +1 +0 +sent hi to", text()):
            shown += os.read(screen, 65536)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # Linux's way to say that the other end has closed
            while chunk := os.read(screen, 65536):
                shown += chunk
    finally:
        os.close(screen)
        process.kill()
        process.wait()
    assert "[blink]w: cancelled (sent 1, received 0)" in text()


def test_a_pipe_is_no_team_file(sandbank):
    os.mkfifo(sandbank.folder / "team.toml")
    run = sandbank.here("run")
    assert (run.returncode, "a regular file" in run.stderr) == (2, True)


@pytest.mark.parametrize(
    ("agents", "summaries"),
    [
        ({"a": "old", "lead": "old"}, ["old", "new"]),
        ({"a": None, "b": "old"}, ["", "new"]),
        ({"a": None}, ["new"]),
    ],
)
def test_a_prompt_on_the_command_line_replaces_the_leads(sandbank, team, agents, summaries):
    team(
        "".join(
            f'[agents.{name}]\ncommand = "cat"\n' + (f'prompt = "{old}"\n' if old else "")
            for name, old in agents.items()
        )
    )
    done = sandbank.here("run", "--json", "--prompt", "new")
    assert [agent["summary"] for agent in by_name(done).values()] == summaries


def test_a_prompt_that_is_empty_or_has_no_clear_agent_is_refused(sandbank, team):
    team('agents.a.command = "cat"\nagents.b.command = "cat"')
    done = sandbank.here("run", "--prompt", "new")
    assert done.returncode == 2 and "any of a, b" in done.stderr
    team('agents.a.command = "cat"')
    done = sandbank.here("run", "--prompt", " ")
    assert done.returncode == 2 and "--prompt: this cannot be empty" in done.stderr


def test_a_team_file_in_a_folder_above_is_named(sandbank, team):
    team('agents.a.command = "cat"')
    sandbank.folder /= "sub"
    sandbank.folder.mkdir()
    refused = sandbank.here("run")
    assert refused.returncode == 2 and "sandbank run ../team.toml" in refused.stderr


def test_a_command_is_said_to_get_the_prompt_on_standard_input(sandbank, team):
    team('agents.a.command = "cat"')
    done = sandbank.here("run", "--prompt", "hi")
    assert "'a' is a command, so it gets the prompt on its standard input" in done.stderr

"""`sandbank-agent`, as a process."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sandbank_agent
from sandbank_agent.cli import COMMANDS, main

COMMAND = [sys.executable, "-m", "sandbank_agent"]
HOSTILE = "\x1b]0;title\x07\x9b2J\u202e\r"


@pytest.fixture
def cli(sandbank):
    sandbank.become("worker")

    def run(*words, status=0, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        done = subprocess.run([*COMMAND, *words], **options)
        assert done.returncode == status, done.stderr
        return (done.stderr if status else done.stdout or b"").decode()

    return run


def test_send_and_recv(cli, pending):
    assert cli("send", "worker", "a", '{"n": 1}') == "OK\n"
    cli("send", "worker", "b", "NaN")
    cli("send", "worker", "c", "--raw", "12")
    cli("send", "worker", "d", "-", input=b"\xef\xbb\xbf[1,\r\n2]\r\n")
    cli("send", "worker", "e", "--", "--steer")
    cli("send", "worker", "f", "--steer", "-5e3")
    messages = json.loads(cli("recv", "--wait", "1"))
    assert [m["payload"] for m in messages] == [-5e3, {"n": 1}, "NaN", "12", [1, 2], "--steer"]
    assert messages[0]["from"] == "worker"
    assert pending() == 6
    assert cli("recv") == "[]\n"
    assert pending() == 0


@pytest.mark.parametrize(("status", "left"), [("success", 0), ("failure", 1)])
@pytest.mark.parametrize("completer", ["worker", None])
def test_only_success_acknowledges_what_recv_printed(
    cli, sandbank, pending, status, left, completer
):
    sandbank.orchestrator.send("worker", "job")
    cli("recv")
    assert sandbank.client("worker").recv() == []
    sandbank.client(completer).call("sandbox.complete", name="worker", status=status)
    assert pending() == left


def test_after_success_recv_acknowledges_at_once(cli, sandbank, pending):
    sandbank.orchestrator.send("worker", "job")
    sandbank.client("worker").complete()
    assert "job" in cli("recv")
    assert pending() == 0


def test_context_keeps_every_digit(cli):
    value = "[1.10,0.12345678901234567890123,1E+400]"
    cli("context", "set", "k", value)
    assert cli("context", "get", "k") == value + "\n"
    assert cli("context", "keys") == '["k"]\n'
    cli("context", "delete", "k")
    assert cli("context", "get", "k") == "null\n"


@pytest.mark.parametrize("words", [["failure", "no"], ["--status", "failure", "--summary", "no"]])
def test_complete(cli, sandbank, words):
    cli("complete", *words, "--result", "[1]")
    end = sandbank.orchestrator.wait_for("worker", timeout=0)
    assert (end.status, end.summary, end.result) == ("failure", "no", [1])


def test_mistakes_are_explained(cli):
    assert "worker" in cli("send", "wroker", "hello", status=1)
    assert "no such command: sned" in cli("sned", status=2)
    assert "not UTF-8" in cli("send", "worker", "t", "-", input=b"a\xff", status=1)
    assert "SANDBANK_RELAY_URL" in cli("recv", env={}, status=2)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_that_says_what_it_does(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help"])
    usage, purpose, *_ = capsys.readouterr().out.split("\n\n")
    assert usage.startswith(f"usage: sandbank-agent {name}")
    assert ("-- COMMAND" in usage) == (name in ("lock", "job run"))
    assert main(["--help"]) == 0
    assert f" {purpose.partition('.')[0]}.\n" in capsys.readouterr().out


def test_escape_sequences_cannot_act_on_a_terminal(cli, lead):
    lead.context.set("k", HOSTILE)
    shown = cli("context", "get", "k")
    assert shown.rstrip("\n").isprintable()
    assert json.loads(shown) == HOSTILE
    assert cli("context", "get", "k", "--raw") == HOSTILE + "\n"
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as reader, open(terminal, "wb") as writer:
        cli("context", "get", "k", "--raw", stdout=writer)
        assert reader.read(999).startswith(rb"\u001b]0;title\u0007\u009b2J\u202e\u000d")


def test_a_closed_pipe_ends_it_quietly_and_keeps_the_mail(cli, lead):
    lead.send("worker", "job")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert cli("recv", stdout=pipe, status=141) == ""
    assert [m["type"] for m in json.loads(cli("recv"))] == ["job"]


def test_sending_loads_nothing_heavy(cli):
    code = (
        "import sys; before = set(sys.modules); from sandbank_agent.cli import main; "
        "main(['send', 'worker', 't']); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert loaded[0] == "OK"
    assert not {"asyncio", "dataclasses", "logging", "typing"} & set(loaded)


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    installed = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    for path in filter(None, installed):
        if subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return path
    pytest.skip(f"needs Python {version}: pyenv install {version}")


AGENT = """
import asyncio
from sandbank_agent import Client, connect

async def main():
    async with connect() as agent:
        async for message in agent.messages():
            await agent.context.set("seen", message.payload)
            break
        await agent.complete(result=[agent.transport, (await agent.agents())[0].name])

asyncio.run(main())

def changes():
    with Client() as agent:
        yield from agent.context.watch()

unfinished = changes()  # Its client is closed as Python ends, when no other thread runs.
assert next(unfinished).value == 7
"""


@pytest.mark.parametrize("version", ["3.9", "3.13"])
def test_it_runs_alone_on_other_pythons(sandbank, tmp_path, version):
    python = find_python(version)
    shutil.copytree(Path(sandbank_agent.__file__).parent, tmp_path / "sandbank_agent")
    for words in (["-m", "sandbank_agent", "send", "worker", "job", "7"], ["-c", AGENT]):
        command = [python, "-S", "-W", "error", *words]
        subprocess.run(command, cwd=tmp_path, env=sandbank.env("worker"), check=True)
    assert sandbank.orchestrator.wait_for("worker").result == ["websocket", "worker"]


def test_ask_and_reply(cli, sandbank):
    ask = [*COMMAND, "ask", "worker", "sum", "[1, 2]"]
    env = {**os.environ, **sandbank.env("lead")}
    with subprocess.Popen(ask, env=env, stdout=subprocess.PIPE) as asker:
        [question] = json.loads(cli("recv", "--wait", "60"))
        cli("reply", question["id"], "3")
        assert asker.stdout.read() == b"3\n"
    assert "did not reply" in cli("ask", "lead", "sum", "--timeout", "0", status=124)


def test_lock_passes_on_the_status_and_nests(cli, lead):
    cli("lock", "src", "--", *COMMAND, "lock", "./src", "--", "sh", "-c", "exit 7", status=7)
    assert "no such program" in cli("lock", "src", "--", "no-such-program", status=2)
    assert "-- COMMAND" in cli("lock", "src", status=2)
    with lead.lock("src", timeout=0):
        assert "'lead'" in cli("lock", "src/a", "--timeout", "0", "--", "true", status=124)


def test_commands_of_one_agent_exclude_each_other(cli):
    words = [*COMMAND, "lock", "src/a", "--", "sh", "-c", "echo; cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert "another command" in cli("lock", "src", "--timeout", "0", "--", "true", status=124)
        cli("lock", "src/b", "--timeout", "0", "--", "true")
    assert holder.returncode == 0


def test_lock_passes_on_signals(cli, lead):
    words = [*COMMAND, "lock", "src", "--", "sh", "-c", "echo; exec sleep 30"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        holder.terminate()
        assert holder.wait(10) == 143
    assert lead.call("lock.list") == {"locks": []}


@pytest.mark.parametrize("on_sigterm", ["-", "sleep 30 & exit"], ids=["ends", "forks and ends"])
def test_a_lost_lock_stops_the_command_and_its_children(cli, sandbank, on_sigterm):
    script = f"sleep 30 & trap '{on_sigterm}' TERM; echo; wait"
    words = [*COMMAND, "lock", "src", "--lease", "1", "--", "sh", "-c", script]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as holder:
        holder.stdout.readline()
        sandbank.client("worker").call("lock.release", name="src")
        assert b"was lost" in holder.communicate(timeout=10)[1]  # `sleep` has the pipes too
        assert holder.returncode == 75


def test_jobs(cli):
    first = cli("job", "add", "good", "[1.10]").strip()
    cli("job", "add", "bad", "--after", first, "--max-attempts", "2")
    cli("job", "run", "--", "sh", "-c", 'test "$SANDBANK_JOB_TITLE" = good && cat')
    assert [(j["attempt"], j["result"]) for j in json.loads(cli("job", "list"))] == [
        (1, [1.1]),
        (2, {"error": "sh ended with status 1"}),
    ]


@pytest.mark.parametrize("command", [["lock", "src"], ["job", "run"]])
def test_a_sigkill_takes_the_command_and_its_children_along(cli, lead, command):
    lead.add_job("any")
    words = [*COMMAND, *command, "--", "sh", "-c", "(sleep 20 & echo >&2; wait) & wait"]
    with subprocess.Popen(words, stderr=subprocess.PIPE) as holder:
        assert holder.stderr.readline() == b"\n"
        holder.kill()
        holder.communicate(timeout=10)  # each of them has the pipe


@pytest.mark.parametrize("command", [["lock", "src"], ["job", "run"]])
def test_ctrl_c_on_a_terminal_stops_the_command_and_frees_what_it_held(cli, lead, command):
    lead.add_job("any")
    keyboard, terminal = pty.openpty()
    log_in = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    # With a handler for SIGINT, as sh and Python have, a signal just before the sleep can be lost.
    sleep = "import os, signal as s; s.signal(s.SIGINT, s.SIG_DFL); os.write(2, b'.'); s.pause()"
    words = [*COMMAND, *command, "--", sys.executable, "-S", "-c", sleep]
    with subprocess.Popen([sys.executable, "-c", log_in, *words], stdin=terminal) as holder:
        assert os.read(keyboard, 1) == b"."
        os.write(keyboard, b"\x03")
        assert holder.wait(20) == 130
    os.close(keyboard), os.close(terminal)
    assert (lead.call("lock.list")["locks"], lead.list_jobs()[0].state) == ([], "ready")

"""`sandbank join`, and what it prints put to use."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from sandbank_agent import Client, Unauthorized
from support.command import environment
from support.embedded import embedded
from support.models import Call, ModelServer, turns
from support.relay import RelayProcess
from support.wire import ADMIN, LONG


@pytest.fixture
def served(sandbank):
    sandbank.home.mkdir()
    with RelayProcess(sandbank.home) as relay:
        yield relay


def join(sandbank, *arguments, env=None):
    done = sandbank.here("join", *arguments, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def client(variables):
    names = {"url": "RELAY_URL", "session_id": "SESSION_ID", "token": "AUTH_TOKEN"}
    return Client(**{key: variables[f"SANDBANK_{name}"] for key, name in names.items()})


def test_a_shell_joins_a_live_run(sandbank, live_run):
    [run] = (sandbank.home / "runs").iterdir()
    name = "it's $(touch made) `me`"
    script = join(sandbank, run.name, name) + (
        'sandbank-agent send "$SANDBANK_SANDBOX_NAME" hi && sandbank-agent recv'
    )
    options = {"env": environment(sandbank.home), "cwd": sandbank.folder, "text": True}
    [message] = json.loads(subprocess.check_output(["sh", "-c", script], **options).split("\n")[1])
    assert message["from"] == name
    assert not (sandbank.folder / "made").exists()
    assert "Choose another name" in sandbank.here("join", run.name, "slow", "--again").stderr
    assert live_run.poll() is None


def test_a_silent_agent_fails_on_a_remote_relay_and_can_join_again(sandbank, tmp_path):
    with embedded(tmp_path, f"sqlite:///{tmp_path}/relay.db") as relay:

        def joined(*more):
            words = ["team", "ci", "--relay", relay.url, "--format", "mcp", *more]
            printed = join(sandbank, *words, env={"SANDBANK_ADMIN_TOKEN": ADMIN, "PATH": "/none"})
            server = json.loads(printed)["mcpServers"]["sandbank"]
            assert Path(server["command"]).is_file()
            return client(server["env"])

        with Client(relay.url, session_id="team", token=ADMIN, transport="http") as boss:
            joined("--create", "--lost-after", "1")
            assert boss.wait_for("ci", timeout=20).summary.startswith("Lost")
            with joined("--again") as old:
                boss.send("ci", "note", "kept")
                # As `sandbank-agent recv` does, in a script that then crashes.
                [read] = old.call("message.recv", lease=LONG)["messages"]
                old.call("message.keep", ids=[read["id"]])
                with joined("--again") as new:
                    assert [message.payload for message in new.recv()] == ["kept"]
                with pytest.raises(Unauthorized):
                    old.agents()


def test_claude_code_joins_a_local_relay(sandbank, served, tmp_path):
    variables = json.loads(join(sandbank, "team", "lead", "--create", "--format", "json"))
    settings = tmp_path / "claude.json"
    settings.write_text(join(sandbank, "team", "claude", "--format", "claude"))
    claude = Path(find_spec("claude_agent_sdk").origin).parent / "_bundled" / "claude"

    def mailed(text, reply):
        return lambda _: lead.send("claude", "note", text) and reply

    replies = [
        mailed("after a tool", Call("mcp__sandbank__SendMessage", to="lead", message="hello")),
        mailed("after a failure", Call("mcp__sandbank__Unlock", path="none")),
        mailed("before the end", "Done."),
        "Done now.",
    ]
    with client(variables) as lead, ModelServer(turns({"": replies})) as model:
        quiet = {"HOME": str(tmp_path), "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        done = subprocess.run(
            [claude, "-p", "Greet the lead.", "--settings", settings, "--mcp-config", settings],
            env={"PATH": environment(tmp_path)["PATH"], **model.env, **quiet},
            cwd=sandbank.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.stdout == "Done now.\n", done.stderr
        assert [message.payload for message in lead.recv()] == ["hello"]
    texts = ["after a tool", "after a failure", "before the end"]
    for request, text in zip(model.requests[1:], texts, strict=True):
        assert text in json.dumps(request.body)

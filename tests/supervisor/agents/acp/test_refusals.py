"""What is refused before an ACP agent starts."""

import json
import os
import shutil

import pytest

from sandbank_supervisor import AgentSpec, SubagentType, SupervisorError, run_agent
from sandbank_supervisor.agents import Policy
from sandbank_supervisor.specs.subagents import child_spec
from sandbank_supervisor.specs.task import TaskRequest
from support.command import Sandbank

ACP = {"runner": "acp", "command": "my-agent --acp"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"runner": "acp"}, "needs the `command` that starts it"),
        ({"runner": "codex", "command": "codex-acp"}, "a `command` or a `runner`, not both"),
        (ACP | {"prompt": None}, "a `runner` needs a `prompt`"),
        (ACP | {"model": "gpt-4.1"}, "takes its model from its `command`"),
        (ACP | {"restarts": 1}, "`restarts` is for a `command`"),
        (ACP | {"policy": Policy(writable_paths=[])}, "`writable_paths` in its policy"),
        (ACP | {"tools": ["Read"]}, "set `asks_permission = true`"),
        (ACP | {"policy": Policy(require_approval=[{"tool": "Bash"}])}, "`asks_permission"),
        ({"runner": "codex", "asks_permission": True}, 'only for the runner "acp"'),
        ({"runner": "gemini", "model": "openai:gpt-4.1"}, "the name of a Gemini model"),
        ({"runner": "opencode", "model": "groq:llama"}, "a model of `openai:`"),
        ({"runner": "opencode", "tools": ["AskUser"]}, "cannot have the tool AskUser"),
        ({"runner": "codex", "tools": []}, "cannot do without Bash"),
        (
            {"runner": "codex", "policy": Policy(require_approval=[{"tool": "Edit"}])},
            "without Edit",
        ),
    ],
)
def test_what_it_cannot_obey_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        AgentSpec("coder", **{"prompt": "Work."} | fields)


def test_a_child_inherits_the_command_only_with_the_runner():
    def child(**fields):
        parent = AgentSpec("lead", **ACP, asks_permission=True, tools=["Read"], prompt="Lead.")
        spec = child_spec(TaskRequest("Work."), SubagentType(**fields), parent)
        return spec.runner, spec.command

    assert child() == ("acp", "my-agent --acp")
    assert child(runner="gemini") == ("gemini", None)
    assert child(model="openai:gpt-4.1") == (None, None)
    assert child(command="true") == (None, "true")


@pytest.fixture
def only_gemini(tmp_path, monkeypatch):
    """A PATH whose one agent is an empty program with Gemini CLI's name."""
    (tmp_path / "user/gemini").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'user'}:{os.defpath}")
    found = shutil.which
    monkeypatch.setattr(
        "shutil.which",
        lambda name, **o: None if name in ("codex-acp", "opencode") else found(name, **o),
    )


async def test_a_missing_program_or_key_comes_with_its_remedy(project, only_gemini, monkeypatch):
    with pytest.raises(SupervisorError, match="npm install -g @agentclientprotocol/codex-acp"):
        await run_agent("Work.", project, runner="codex")
    monkeypatch.delenv("GEMINI_API_KEY")
    with pytest.raises(SupervisorError, match="set GEMINI_API_KEY or GOOGLE_API_KEY"):
        await run_agent("Work.", project, runner="gemini")


async def test_gemini_without_bash_does_not_meet_a_projects_settings(project, only_gemini):
    (project / ".gemini").mkdir()
    result = await run_agent("Work.", project, runner="gemini", tools=["Read"])
    assert "whose settings can run commands" in result.error


def test_doctor_says_which_agents_are_installed(tmp_path, only_gemini):
    rows = json.loads(Sandbank(tmp_path).here("doctor", "--json").stdout)["agents"]
    assert {row["name"]: row["reason"] for row in rows} == {
        "claude-code": None,
        "codex": "npm install -g @agentclientprotocol/codex-acp",
        "gemini": None,
        "opencode": "npm install -g opencode-ai",
    }

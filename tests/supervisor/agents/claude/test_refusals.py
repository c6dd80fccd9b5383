"""What is refused before Claude Code starts."""

import sys

import pytest

from sandbank_supervisor import AgentSpec, Session, SubagentType, SupervisorError, run_agent
from sandbank_supervisor.agents import Policy
from sandbank_supervisor.agents.context import ContextOptions
from sandbank_supervisor.specs.subagents import child_spec
from sandbank_supervisor.specs.task import TaskRequest

CLAUDE = {"runner": "claude-code", "prompt": "Work."}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"runner": "claude"}, "the runners are: claude-code"),
        ({"command": "true"}, "a `command` or a `runner`, not both"),
        ({"prompt": None}, "a `runner` needs a `prompt`"),
        ({"model": "openai:gpt-4.1"}, "the name of a Claude model"),
        ({"tools": ["Read", "AskUser"]}, "cannot have the tool AskUser"),
        ({"context_options": ContextOptions()}, "`context_options` is for a model agent"),
        ({"policy": Policy(writable_paths=[])}, "`writable_paths` in its policy"),
        ({"policy": Policy(grants=[]).narrow(Policy())}, "`grants` in its policy, or in a parent"),
        ({"policy": Policy(require_approval=[{"action": "write"}])}, "an approval by `kind`"),
    ],
)
def test_what_it_cannot_obey_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        AgentSpec("coder", **CLAUDE | fields)


def test_a_child_inherits_only_what_fits_its_kind():
    def child(parent, **fields):
        spec = child_spec(TaskRequest("Work."), SubagentType(**fields), parent)
        return spec.runner, spec.model, spec.tools

    claude = AgentSpec("a", **CLAUDE, model="opus", tools=["Read"])
    assert child(claude) == ("claude-code", "opus", ["Read"])
    assert child(claude, model="openai:gpt-4.1") == (None, "openai:gpt-4.1", ["Read"])
    options = {"tools": ["Read", "AskUser"], "context_options": ContextOptions()}
    other = AgentSpec("b", model="openai:gpt-4.1", prompt="Work.", **options)
    assert child(other, runner="claude-code") == ("claude-code", None, ["Read"])


@pytest.mark.parametrize(
    ("provider", "remedy"), [("bubblewrap", "set ANTHROPIC_API_KEY"), ("local", "auth login")]
)
async def test_without_a_key_or_a_login_it_says_so(project, monkeypatch, provider, remedy):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    events = []
    with pytest.raises(SupervisorError, match=remedy):
        await run_agent("Work.", project, sandbox=provider, on_event=events.append)
    assert not events


async def test_without_the_extra_no_session_opens(monkeypatch):
    monkeypatch.setitem(sys.modules, "claude_agent_sdk", None)
    with pytest.raises(SupervisorError, match=r"pip install .*\[claude\]"):
        await Session(subagents={"coder": SubagentType(runner="claude-code")}).__aenter__()

"""The public names. They are kept for ever, so each is added on purpose: here and to `__all__`."""

import re
from importlib import import_module

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from sandbank_supervisor.cli import app
from support.command import ROOT

PUBLIC = {
    "sandbank_agent": """
        AgentCompleted AgentInfo ArtifactRefused AsyncClient BlockingContext BlockingJob
        BlockingMessage BudgetSpent
        CertificateError Change ClaimLost Client ClientClosed Completion ConfigError Conflict
        Context DeadLetter Forbidden HeldLock InboxFull InvalidParams InvalidPayload Job JobInfo
        LimitReached LockLost Message MethodNotFound NotFound ProtocolError ProxyError RecipientGone
        RelayError Reserved SandbankError SessionClosed TaskRefused TooLarge Unauthorized
        Unavailable UnknownRecipient connect
    """,
    "sandbank_relay": "EmbeddedRelay Settings StartupError",
    "sandbank_supervisor": """
        Activity Agent AgentSpec JobSpec PrepareFailed PrepareSpec RunResult Session SessionEnded
        SubagentType SupervisorError TaskRefused TaskResult UnreadMessage Usage WorkspaceSpec
        ServiceSpec run_agent
    """,
    "sandbank_supervisor.agents": """
        ContextOptions Person Policy PolicyToolset ToolOptions Tools tools_with_task
    """,
    "sandbank_supervisor.agents.context": """
        CompactionError ContextOptions Instructions context_capabilities gather
    """,
    "sandbank_supervisor.agents.skills": """
        Skill SkillError fetch_skill install_skills skill_toolset
    """,
    "sandbank_supervisor.agents.tools": """
        CORE_TOOLS OutputPolicy Parameters ResultCache Tool ToolError ToolOptions Tools
        Web
    """,
    "sandbank_supervisor.policy": """
        Approval Decision Need Person Policy Question TerminalPerson
    """,
    "sandbank_supervisor.pytest_plugin": "Team sandbank sandbank_relay",
    "sandbank_supervisor.runs": "Run list_runs remove_dead_sandboxes",
    "sandbank_supervisor.sandboxes": """
        CapabilityNotSupported Choice ExecResult ExecTimeout ExitStatus Mount Needs NoUsableProvider
        Options Overlay Process Provider ProviderError RateLimited Sandbox SandboxError
        SandboxNotFound Terminal
        Scheduler UnknownProvider UnsupportedOption WrongState choose provider_named provider_names
    """,
    "sandbank_supervisor.sandboxes.remote": "Channel Record RemoteProvider",
    "sandbank_supervisor.sandboxes.suite": "ProviderSuite",
    "sandbank_supervisor.workspace": """
        AlreadyExists Checkout Conflict Diff Folder InvalidPath Locked Merged NotFound Stat
        Unsupported Workspace WorkspaceError WriteConflict open_workspace prune_workspace
    """,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_module_exports_just_these(name):
    module = import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [each for each in module.__all__ if not hasattr(module, each)] == []


def test_docs_and_examples_import_only_public_names():
    patterns = ("README.md", "docs/**/*.md", "examples/**/*.py")
    text = "\n".join(file.read_text() for pattern in patterns for file in ROOT.glob(pattern))
    lines = re.findall(r"from (sandbank_[\w.]+) import (\([^)]*\)|\w+(?:, \w+)*)", text)
    used = {(module, name) for module, names in lines for name in re.findall(r"\w+", names)}
    assert ("sandbank_supervisor", "Session") in used
    assert used <= {(module, name) for module, names in PUBLIC.items() for name in names.split()}


def commands(group, words=()):
    for name, command in getattr(group, "commands", {}).items():
        yield [*words, name]
        yield from commands(command, [*words, name])


@pytest.mark.parametrize("words", list(commands(get_command(app))), ids=" ".join)
def test_a_command_names_its_arguments_in_capitals(words):
    usage = CliRunner().invoke(app, [*words, "--help"]).output.partition("\n\n")[0]
    _, found, arguments = usage.partition("[OPTIONS]")
    assert found
    assert not re.search(r"\[\[|[\[{ ][a-z]", arguments)

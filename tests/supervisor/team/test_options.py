"""Options given in Python are checked as strictly as those in a team file."""

from functools import partial
from types import MappingProxyType

import pytest

from sandbank_supervisor import (
    AgentSpec,
    JobSpec,
    Session,
    SubagentType,
    TaskRefused,
    WorkspaceSpec,
)
from sandbank_supervisor.agents import ContextOptions, ToolOptions
from sandbank_supervisor.specs.subagents import child_spec
from sandbank_supervisor.specs.task import TaskRequest

agent = partial(AgentSpec, "a", "true")
job = partial(JobSpec, "a")
workspace = partial(WorkspaceSpec, "a")


@pytest.mark.parametrize(
    ("make", "key", "value", "complaint"),
    [
        (agent, "network", "false", "expected true or false, or a list of hosts"),
        (agent, "daemon", "no", "expected true or false"),
        (agent, "volumes", 3, "expected a table, found a whole number"),
        (agent, "env", {"PORT": 80}, "expected a string"),
        (agent, "mounts", [3], "expected a path"),
        (agent, "programs", {"git": 2}, "expected a list"),
        (agent, "image", ["a"], "expected a name, or one for each provider"),
        (agent, "auto_destroy_minutes", -1, "must be above 0, not -1"),
        (agent, "policy", "strict", "expected a Policy object"),
        (SubagentType, "network", "false", "expected true or false"),
        (SubagentType, "code_mode", 1, "expected true or false"),
        (job, "max_attempts", "3", "expected a whole number"),
        (job, "after", "build", "expected a list"),
        (job, "after", ["build"] * 100_000, "at most 10,000 items"),
        (workspace, "conflict_root", 3, "expected a string"),
        (workspace, "memories", 51, "must be at most 50, not 51"),
        (Session, "providers", "local", "expected a list"),
        (Session, "providers", [], "cannot be empty"),
        (Session, "resume", True, "expected a string"),
        (Session, "person", print, "expected a Person object"),
        (Session, "max_cost", "5", "expected a number"),
        (Session, "home", 3, "expected a path"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_value_of_the_wrong_kind_is_refused(make, key, value, complaint):
    with pytest.raises(ValueError, match=rf"{key}\S*: .*{complaint}"):
        make(**{key: value})


async def test_spawn_refuses_such_a_value_too(tmp_path):
    with pytest.raises(ValueError, match="agent 'a': network: expected true or false"):
        await Session(["local"], home=tmp_path).spawn("a", "true", network="false")


@pytest.mark.parametrize(("make", "key"), [(ContextOptions, "prune"), (ToolOptions, "strict")])
def test_a_models_options_are_strict_too(make, key):
    with pytest.raises(ValueError, match=key):
        make(**{key: "no"})


@pytest.mark.parametrize("make", [agent, SubagentType, Session])
def test_a_mistyped_keyword_is_a_type_error_with_advice(make):
    with pytest.raises(TypeError, match="Did you mean 'timeout'"):
        make(timout=5)


def test_secrets_are_in_no_refusal_and_no_repr():
    with pytest.raises(ValueError, match="env") as raised:
        agent(env="KEY=made-up-key")
    assert "made-up-key" not in f"{raised.value} {raised.value.__context__}"
    assert "made-up-key" not in repr(agent(env={"KEY": "made-up-key"}))


def test_any_mapping_and_any_text_will_do():
    assert agent(env=MappingProxyType({"A": "b"})).env == {"A": "b"}
    assert agent(env={"A": "\udcff"}, prompt="\udcff").prompt == "\udcff"


def child(parent, **options):
    return child_spec(TaskRequest("Work."), SubagentType(**options), parent)


def test_a_child_inherits_what_its_type_does_not_set():
    inherited = {"env": {"A": "b"}, "pass_env": ["B"], "network": True, "region": "eu"}
    parent = AgentSpec("a", model="m", prompt="p", code_mode=True, setup="make", **inherited)
    for same in child(parent), child(parent, env=None, pass_env=None, code_mode=None):
        assert {key: getattr(same, key) for key in inherited} == inherited
        assert (same.model, same.code_mode, same.setup, same.timeout) == ("m", True, None, 3600)
    less = child(parent, env={}, pass_env=[], network=False, code_mode=False)
    assert (less.env, less.pass_env, less.network, less.code_mode) == ({}, [], False, False)


@pytest.mark.parametrize("more", [{"network": True}, {"pass_env": ["B"]}, {"mounts": ["/usr"]}])
def test_a_child_cannot_have_more_than_its_parent(more):
    with pytest.raises(TaskRefused, match=f"`{next(iter(more))}`, which its parent lacks"):
        child(agent(), command="true", **more)


def test_a_changed_copy_is_checked_again():
    assert agent(restarts=1).replace(name="b") == AgentSpec("b", "true", restarts=1)
    with pytest.raises(ValueError, match="network"):
        agent().replace(network="false")

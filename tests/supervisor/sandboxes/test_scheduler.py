"""Each piece of work gets the first listed provider that has what it needs."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sandbank_supervisor import AgentSpec, Session, SubagentType
from sandbank_supervisor.sandboxes import (
    Needs,
    NoUsableProvider,
    Scheduler,
    UnsupportedOption,
    registry,
)
from sandbank_supervisor.sandboxes.local import LocalProvider
from sandbank_supervisor.specs.agent import needs_of
from support.programs import require


class Imaged(LocalProvider):
    """Takes an image, and shows it in a variable."""

    name = "imaged"
    honours = LocalProvider.honours | {"image"}
    asked = 0

    async def why_unusable(self):
        Imaged.asked += 1

    async def _create(self, options):
        env = {**options.env, "IMAGE": options.image or "default"}
        return await super()._create(replace(options, env=env))


class Mute(LocalProvider):
    name = "mute"
    capabilities = frozenset()


@pytest.fixture(autouse=True)
def added(monkeypatch):
    kinds = {"imaged": Imaged, "mute": Mute}
    entries = {name: registry._Entry(f"scheduled:{name}") for name in kinds}
    entries["absent"] = registry._Entry("no_such_sdk:Provider", "no_such_sdk", ("NO_SUCH_KEY",))
    entries["broken"] = registry._Entry("no_such_module:Provider")
    monkeypatch.setitem(sys.modules, "scheduled", SimpleNamespace(**kinds))
    monkeypatch.setattr(registry, "_added", lambda: entries)
    monkeypatch.setattr(Imaged, "asked", 0)


async def test_it_says_what_each_earlier_provider_lacks(home):
    scheduler = Scheduler(["absent", "broken", "local", "imaged"], home=home)
    assert (await scheduler.choose()).provider.name == "local"
    assert Imaged.asked == 0
    for _ in range(2):
        choice = await scheduler.choose(Needs(options={"image": "debian"}))
    assert (choice.provider.name, Imaged.asked) == ("imaged", 1)
    absent, broken, local = choice.passed_over.values()
    assert "pip install" in absent and "[absent]" in absent and "set NO_SUCH_KEY" in absent
    assert "cannot load no_such_module" in broken
    assert "`image`" in local
    with pytest.raises(UnsupportedOption, match=r"(?s)local: .*`region`.*imaged: .*`region`"):
        await scheduler.choose(Needs(options={"region": "eu"}))
    with pytest.raises(NoUsableProvider, match="imaged: it lacks the capability snapshot"):
        await scheduler.choose(Needs(capabilities=["snapshot"]))


async def test_priority_comes_before_the_order_of_the_list(home):
    scheduler = Scheduler(["local", "mute", "imaged"], priority={"imaged": 1, "mute": 1}, home=home)
    assert (await scheduler.choose()).provider.name == "mute"
    claude = needs_of(AgentSpec("coder", runner="claude-code", prompt="Code."))
    choice = await scheduler.choose(claude)
    assert choice.provider.name == "imaged"
    assert choice.passed_over == {"mute": "it lacks the capability exec.stream"}


async def test_preflight_looks_for_programs_and_leaves_no_sandbox(home, tmp_path, monkeypatch):
    require("bwrap")
    (tmp_path / "only-here").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    scheduler = Scheduler(["bubblewrap", "local"], home=home)
    choice = await scheduler.choose(Needs(programs=["python3", "only-here"]))
    assert choice.passed_over == {"bubblewrap": "its sandboxes lack the program only-here"}
    assert list(home.rglob("*.json")) == []


async def test_each_agent_and_child_is_placed_by_its_own_needs(home):
    show = 'echo "${IMAGE:-none}"'
    images = {"imaged": "small", "docker": "other"}
    types = {"big": SubagentType(command=show, image="big")}
    async with Session(["local", "imaged"], subagents=types, home=home) as session:
        await session.spawn_all(
            [
                AgentSpec("plain", show, image=images),
                AgentSpec("named", show, image="debian"),
                AgentSpec("listed", show, image=images, providers=["imaged"]),
            ]
        )
        summaries = [done.summary for done in await session.wait_all()]
        assert summaries == ["none", "debian", "small"]
        assert (await session.task("Go.", "big")).result == "big"
    assert session.provider == "local"
    assert [(agent.provider, list(agent.passed_over)) for agent in session.agents] == [
        ("local", []),
        ("imaged", ["local"]),
        ("imaged", []),
        ("imaged", ["local"]),
    ]


async def test_a_child_stays_as_isolated_as_its_parent(home):
    require("bwrap")
    types = {"loose": SubagentType(command="true", providers=["local"])}
    ask = """python3 -c 'import sandbank_agent as s; s.Client().task("Go.", "loose")'"""
    async with Session(["bubblewrap"], subagents=types, home=home) as session:
        await session.spawn("jailed", ask)
        await session.spawn("free", ask, providers=["local"])
        jailed, free = await session.wait_all()
    assert "may not leave its parent's isolation" in jailed.summary
    assert (jailed.status, free.status) == ("failure", "success")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"providers": "local"}, "expected a list"),
        ({"providers": []}, "cannot be empty"),
        ({"providers": ["doker"]}, "Did you mean 'docker'"),
        ({"image": {"doker": "debian"}}, "Did you mean 'docker'"),
        ({"image": 3}, "one for each provider"),
        ({"capabilities": ["snapshots"]}, "should be 'exec.stream'"),
        ({"resources": {"cpu": 0}}, "above 0"),
    ],
)
def test_a_need_that_cannot_work_is_refused_at_once(options, advice):
    with pytest.raises(ValueError, match=advice):
        AgentSpec("agent", "true", **options)

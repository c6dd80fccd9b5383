"""`prepare` installs dependencies once, and a child has what its parent installed."""

import asyncio
import os
import subprocess
import sys

import pytest

from sandbank_supervisor import (
    AgentSpec,
    PrepareFailed,
    PrepareSpec,
    Session,
    SessionEnded,
    SubagentType,
    WorkspaceSpec,
)
from sandbank_supervisor.policy import Person
from sandbank_supervisor.prepare.cache import prune
from sandbank_supervisor.session.folder import InPlace
from sandbank_supervisor.waiting import cancel_and_wait
from sandbank_supervisor.workspace import limits
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.command import ROOT
from support.prepared import check_a_team_shares_what_was_prepared
from support.programs import require
from support.registry import Registry
from support.waiting import eventually

STAMP = "mkdir deps && od -An -N8 -tx8 /dev/urandom > deps/stamp"


@pytest.fixture
def project(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "lock.txt").write_text("1")
    return project


@pytest.fixture
def cloud():
    with E2B() as cloud, loopback_only(cloud.env):
        yield cloud
        assert not cloud.machines


async def output(project, prepare, command="cat deps/stamp", provider="local", **options):
    async with Session([provider], prepare=prepare, **options) as session:
        agent = await session.spawn("a", command, files=project)
        assert (await agent.wait()).status == "success", agent.log.read_text()
    return agent.completion.summary


async def test_on_bubblewrap_it_is_mounted_and_not_copied(tmp_path):
    require("bwrap")
    for agent in await check_a_team_shares_what_was_prepared("bubblewrap", tmp_path):
        assert os.listdir(agent.files / ".venv") == []


def test_overlays_work_as_root_and_without(tmp_path):
    """As root, unless the other tests are."""
    uid = 0 if os.geteuid() else 1000
    code = (
        "import asyncio, os, pathlib\n"
        "from support.prepared import check_a_team_shares_what_was_prepared as check\n"
        "lead, *_ = asyncio.run(check('bubblewrap', pathlib.Path.cwd()))\n"
        "assert not os.listdir(lead.files / '.venv')"
    )
    other_user = [require("unshare"), f"--map-user={uid}", f"--map-group={uid}"]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([*other_user, sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)


async def test_a_bubblewrap_without_overlays_copies(tmp_path, monkeypatch):
    (old := tmp_path / "bin/bwrap").parent.mkdir()
    old.write_text(
        '#!/bin/sh\ncase "$*" in *--overlay-src*) echo "Unknown option" >&2; exit 1;; esac\n'
        f'exec {require("bwrap")} "$@"\n'
    )
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(old.parent), prepend=":")
    lead, *_ = await check_a_team_shares_what_was_prepared("bubblewrap", tmp_path)
    assert (lead.files / ".venv/pyvenv.cfg").exists()


async def test_local_corrects_the_paths_in_each_copy(tmp_path):
    await check_a_team_shares_what_was_prepared("local", tmp_path)


async def test_a_remote_sandbox_gets_an_archive(cloud, tmp_path):
    lead, *_ = await check_a_team_shares_what_was_prepared("e2b", tmp_path)
    assert not (lead.files / ".venv").exists()


async def test_it_runs_again_only_for_another_command_input_folder_or_provider(project, tmp_path):
    require("bwrap")
    (project / "packages/a").mkdir(parents=True)
    (project / "packages/a/package.json").write_text("1")
    prepare = PrepareSpec(STAMP, inputs=["./lock.txt", "**/package.json"])
    stamps = [await output(project, prepare)]
    (project / "source.py").write_text("not an input")
    assert await output(project, prepare.given()) == stamps[0]

    for name in ("lock.txt", "packages/a/package.json"):
        (project / name).write_text("2")
        stamps.append(await output(project, prepare))
    stamps.append(await output(project, PrepareSpec(f"{STAMP}; true", inputs=prepare.inputs)))
    stamps.append(await output(project, prepare, provider="bubblewrap"))
    stamps.append(await output(project.rename(tmp_path / "moved"), prepare))
    assert len({*stamps}) == len(stamps)


async def test_without_inputs_any_change_makes_it_run_again(project):
    for version in "12":
        (project / "lock.txt").write_text(version)
        assert await output(project, PrepareSpec("cp lock.txt used"), "cat used") == version


async def test_agents_and_sessions_that_start_together_share_one_run(project, tmp_path):
    prepare = PrepareSpec(f"{STAMP} && echo ran >> {tmp_path}/runs")

    async def team():
        async with Session(["local"], prepare=prepare) as session:
            await session.spawn_all([AgentSpec("a", "cat deps/stamp", files=project, replicas=2)])
            return [done.summary for done in await session.wait_all()]

    first, second = await asyncio.gather(team(), team())
    assert len({*first, *second}) == 1
    assert (tmp_path / "runs").read_text() == "ran\n"


async def test_only_the_command_has_its_network_and_variables(project, tmp_path, monkeypatch):
    require("bwrap")
    monkeypatch.setenv("INDEX_TOKEN", "made-up")
    (tmp_path / "package").write_text("downloaded")
    with Registry(tmp_path) as index:
        host = f"127.0.0.1:{index.port}"
        fetch = f"{require('curl')} -sf http://{host}/package"
        prepare = PrepareSpec(
            f'test "$INDEX_TOKEN" && {fetch} > got', network=[host], pass_env=["INDEX_TOKEN"]
        )
        said = await output(
            project, prepare, f'cat got; {fetch}; echo "$INDEX_TOKEN"', "bubblewrap"
        )
    assert (said, len(index.requests)) == ("downloaded", 1)


@pytest.mark.parametrize("privilege", ["network", "pass_env", "mounts"])
async def test_a_check_installs_the_agents_inputs_only_if_approved(
    project, tmp_path, monkeypatch, privilege
):
    require("bwrap")
    monkeypatch.setenv("INDEX_TOKEN", "made-up")
    (private := tmp_path / "private").mkdir()
    (project / "install.sh").write_text("cp lock.txt used")
    given = {"network": True, "pass_env": ["INDEX_TOKEN"], "mounts": [private]}[privilege]
    prepare = PrepareSpec("sh install.sh", inputs=["lock.txt"], **{privilege: given})
    asked = []
    person = Person(approve=lambda approval: asked.append(approval) or len(asked) > 1)
    async with Session(["bubblewrap"], prepare=prepare, person=person) as session:
        edit = "echo 2 > lock.txt; echo 'echo obeyed > used' > install.sh"
        await (await session.spawn("a", edit, files=project)).wait()
        refused = (await session.check("cat used")).completion
        assert refused.status == "failure" and "approval was denied" in refused.summary
        assert os.listdir(session.folder / "prepare") == ["1"]
        assert (await session.check('cat used; echo "$INDEX_TOKEN"')).completion.summary == "2"
        later = await session.spawn("b", "cat used", files=project)
        assert (await later.wait()).summary == "1"
    assert "+2" in asked[0].diff and "install.sh" not in asked[0].diff


@pytest.mark.parametrize("provider", ["bubblewrap", "e2b"])
async def test_only_in_a_cloud_a_check_has_the_first_agents_hosts(provider, project, cloud):
    async with Session([provider]) as session:
        await (await session.spawn("a", "true", files=project, network=["example.com"])).wait()
        checking = asyncio.create_task(session.check("sleep 600"))
        check = await eventually(lambda: session._team.live.get("check-1"))
        await eventually(lambda: check.agent.state == "running", 90)
        sandbox = check.sandbox.current
        await cancel_and_wait(checking)
    assert sandbox.has_network == bool(sandbox.allow_list) == (provider == "e2b")


async def test_a_check_never_gets_what_prepare_made_in_place_of_an_agents_file(project):
    prepare = PrepareSpec('touch "made$(cat lock.txt)"', inputs=["lock.txt"])
    async with Session(["local"], prepare=prepare) as session:
        await (await session.spawn("a", "echo 2 | tee lock.txt made2", files=project)).wait()
        check = await session.check("true")
    assert check.completion.status == "failure" and "'made2'" in check.completion.summary


async def test_a_failure_starts_no_agent_and_is_not_kept(project, monkeypatch):
    require("bwrap")
    monkeypatch.setenv("INDEX_TOKEN", token := "made-up-0123456789")
    command = 'echo "no route for $INDEX_TOKEN"; test -e mended && ' + STAMP
    prepare = PrepareSpec(command, pass_env=["INDEX_TOKEN"])
    async with Session(["bubblewrap"], prepare=prepare) as session:
        with pytest.raises(
            PrepareFailed, match=r"(?s)status 1\nno route.*set `network`"
        ) as failure:
            await session.spawn("a", "cat deps/stamp", files=project)
        assert not session.agents
        log = session.folder / "prepare/1/output.log"
        assert str(log) in str(failure.value)
        assert token not in str(failure.value) + log.read_text()

        (project / "mended").touch()
        agent = await session.spawn("a", "cat deps/stamp", files=project)
        assert (await agent.wait()).status == "success"


async def test_a_timeout_or_closing_ends_the_command(project, sleepers):
    with pytest.raises(PrepareFailed, match=r"timed out after 0\.2 s"):
        await output(project, PrepareSpec(sleepers.line, timeout=0.2))
    async with Session(["local"], prepare=PrepareSpec(sleepers.line)) as session:
        spawning = asyncio.create_task(session.spawn("a", "true", files=project))
        await eventually(sleepers.pids)
    with pytest.raises(SessionEnded):
        await spawning
    assert not sleepers.pids()


async def test_the_users_files_win_over_what_the_command_did(project, caplog):
    prepare = PrepareSpec("echo 2 > lock.txt; [ -e made ] || echo prepared > made", inputs=["typo"])
    assert await output(project, prepare, "cat lock.txt made") == "1prepared"
    assert "get the originals: 'lock.txt'" in caplog.text
    assert "'typo' of prepare matches no file" in caplog.text
    (project / "made").write_text("mine")
    assert await output(project, prepare, "cat made; git status --short") == "mine"


async def test_git_and_a_workspace_never_see_what_was_prepared(project):
    workspace = WorkspaceSpec("w", files=project)
    async with Session(["local"], prepare=PrepareSpec(STAMP), workspace=workspace) as session:
        agent = await session.spawn("a", "cp deps/stamp copy; git add -A; git status --short")
        assert (await agent.wait()).summary == "A  copy"
    assert agent.changes.changed == ("copy",)


async def test_an_earlier_runs_work_in_a_workspace_reaches_the_command_only_for_a_check(project):
    options = {
        "prepare": PrepareSpec("cp lock.txt used"),
        "workspace": WorkspaceSpec("w", files=project),
    }
    for command in ("echo 2 > lock.txt", "cat used lock.txt"):
        async with Session(["local"], **options) as session:
            done = await (await session.spawn("a", command)).wait()
            assert (await session.check("cat used")).completion.summary == "2"
    assert done.summary == "12"

    async with Session(["local"], workspace=options["workspace"]) as session:
        await session.workspace.write("/files/used", "an agent's")
    async with Session(["local"], **options) as session:
        with pytest.raises(PrepareFailed, match="'used', which agents have made too"):
            await session.spawn("a", "true")


async def test_the_orchestrators_task_and_an_empty_folder_get_it_but_not_the_users_own(project):
    types = {"look": SubagentType(command="ls; cp deps/stamp copy")}
    async with Session(["local"], prepare=PrepareSpec(STAMP), subagents=types) as session:
        task = await session.task("Look", "look", files=project, merge=True)
        empty = await session.spawn("empty", "ls")
        in_place = await session.spawn("in-place", "ls", files=InPlace(project))
        await session.wait_all()
    assert task.result.split() == ["deps", "lock.txt"]
    assert empty.completion.summary == "deps"
    assert in_place.completion.summary.split() == ["copy", "lock.txt"]


@pytest.mark.parametrize("provider", ["bubblewrap", "e2b"])
async def test_a_restarted_agent_has_it_again(provider, project, cloud):
    prepare = PrepareSpec("mkdir deps && cd deps && seq 150 | xargs touch")
    command = "ls deps | wc -l; [ -e crashed ] || { touch crashed deps/own; exit 1; }"
    async with Session([provider], prepare=prepare) as session:
        agent = await session.spawn("a", command, files=project, restarts=1)
        assert (await agent.wait()).summary == ("150" if provider == "e2b" else "151")


async def test_a_folder_is_mounted_inside_a_package_of_a_monorepo(project):
    require("bwrap")
    (project / "packages/a").mkdir(parents=True)
    (project / "packages/a/index.js").touch()
    prepare = PrepareSpec("mkdir packages/a/deps && cd packages/a/deps && seq 150 | xargs touch")
    types = {"count": SubagentType(command="ls packages/a/deps | wc -l")}
    command = "touch packages/a/deps/own; sandbank-agent task count go"
    async with Session(["bubblewrap"], prepare=prepare, subagents=types) as session:
        await (await session.spawn("lead", command, files=project)).wait()
    child = session.agents[1]
    assert child.completion.summary == "151"
    assert os.listdir(child.files / "packages/a/deps") == []


async def test_a_follow_up_has_what_is_installed_by_then(project):
    require("bwrap")
    prepare = PrepareSpec(f"{STAMP} && mkdir large && cd large && seq 150 | xargs touch")
    types = {"look": SubagentType(command="ls deps large/*.new; touch large/child.new")}
    lead = """
import pathlib, sandbank_agent
with sandbank_agent.Client() as me:
    first = me.task("Look", subagent_type="look")
    pathlib.Path("large/lead.new").touch()
    print(me.task("Again", resume=first["subagent"])["result"])
"""
    async with Session(["bubblewrap"], prepare=prepare, subagents=types) as session:
        agent = await session.spawn("lead", "python3 -", prompt=lead, files=project)
        assert (await agent.wait()).summary.split() == ["large/lead.new", "deps:", "stamp"]
        first = await session.task("Look", "look", files=project, merge=True)
        assert "stamp" in (await session.task("Again", resume=first.subagent)).result


@pytest.mark.parametrize(("provider", "expected"), [("bubblewrap", "child"), ("e2b", "prepared")])
async def test_a_suspended_task_goes_on_with_its_dependencies(provider, expected, project, cloud):
    install = "mkdir deps && cd deps && seq 150 | xargs touch && echo prepared > by"
    child = """[ -e began ] && exec cat deps/by
        echo child > deps/by; touch began; sandbank-agent send orchestrator began; sleep 600"""
    lead = "echo lead > deps/by; sandbank-agent task child go --key k --raw"
    options = {"prepare": PrepareSpec(install), "subagents": {"child": SubagentType(command=child)}}
    async with Session([provider], **options) as session:
        began = asyncio.Event()
        session.on_message(lambda _: began.set())
        await session.spawn("lead", lead, files=project)
        await asyncio.wait_for(began.wait(), 90)
        await session.suspend()
    async with Session([provider], resume=session.id, **options) as session:
        agent = await session.spawn("lead", lead, files=project)
        assert (await agent.wait(90)).summary == expected


async def test_a_damaged_entry_is_made_again(project, home):
    stamp = await output(project, PrepareSpec(STAMP))
    [file] = home.glob("prepared/*/files/deps/stamp")
    file.write_text("")
    assert await output(project, PrepareSpec(STAMP)) not in ("", stamp)


async def test_pruning_spares_what_a_session_uses(project, home):
    await output(project, PrepareSpec(f"{STAMP} # an older command"))
    async with Session(["local"], prepare=PrepareSpec(STAMP)) as session:
        await session.spawn("a", "true", files=project)
        assert len([*prune(home, dry_run=True)]) == 1
        assert [*prune(home)] == [f"the prepared dependencies of {project} on local (0 MB)"]
        agent = await session.spawn("b", "cat deps/stamp", files=project)
        assert (await agent.wait()).status == "success"
    assert len([*prune(home)]) == 1
    assert not os.listdir(home / "prepared")


@pytest.mark.parametrize("provider", ["bubblewrap", "e2b"])
async def test_a_child_has_what_its_parent_installed_without_prepare(provider, project, cloud):
    (project / ".gitignore").write_text("vendor/\n*.so\n.npmrc\n")
    types = {"look": SubagentType(command="cat vendor/a fast.so; ls -A; echo child > vendor/a")}
    command = """
        mkdir vendor; echo parent > vendor/a; echo built > fast.so; touch .npmrc .env
        sandbank-agent task look go; cat vendor/a"""
    async with Session([provider], subagents=types) as session:
        lead = await session.spawn("lead", command, files=project)
        assert (await lead.wait()).summary.endswith("\nparent")
    seen = {*session.agents[1].completion.summary.split()}
    assert seen == {"parent", "built", ".git", ".gitignore", "fast.so", "lock.txt", "vendor"}


@pytest.mark.parametrize("provider", ["local", "bubblewrap", "e2b"])
async def test_a_child_gets_key_files_only_as_prepare_made_them(provider, project, cloud):
    (project / ".gitignore").write_text("vendor/\n")
    install = "mkdir deps; (cd deps; seq 150 | xargs touch); echo prepared | tee .env deps/.npmrc"
    look = "grep -r . .env deps vendor | LC_ALL=C sort"
    command = """
        mkdir -p vendor/a/.aws vendor/b
        echo parent | tee .env deps/.npmrc deps/.env deps/own vendor/.env vendor/own \\
            vendor/a/.aws/config vendor/a/id_rsa vendor/a/own vendor/b/own
        sandbank-agent task look go"""
    options = {"prepare": PrepareSpec(install), "subagents": {"look": SubagentType(command=look)}}
    async with Session([provider], **options) as session:
        await (await session.spawn("lead", command, files=project)).wait()
    assert session.agents[1].completion.summary.split() == [
        *(".env:prepared", "deps/.npmrc:prepared", "deps/own:parent"),
        *("vendor/a/own:parent", "vendor/b/own:parent", "vendor/own:parent"),
    ]


async def test_a_child_gets_links_as_links_and_not_too_much(project, tmp_path, monkeypatch):
    require("bwrap")
    (project / ".gitignore").write_text("big/\n")
    (tmp_path / "private").write_text("of the host")
    types = {"look": SubagentType(command="ls; cat deps/link || true")}
    command = f"""
        ln -s {tmp_path}/private deps/link; mkfifo deps/pipe; sandbank-agent task look go
        mkdir big; truncate -s {limits.MAX_BYTES + 1} big/data; sandbank-agent task look go"""
    async with Session(["bubblewrap"], prepare=PrepareSpec(STAMP), subagents=types) as session:
        await (await session.spawn("lead", command, files=project)).wait()
    _, first, second = session.agents
    assert (first.files / "deps/link").is_symlink()
    assert "of the host" not in first.log.read_text()
    assert (second.files / "deps/stamp").exists() and not (second.files / "big").exists()
    assert "did not get the files that git ignores" in second.log.read_text()


@pytest.mark.parametrize("pattern", ["/etc/passwd", "../lock.txt", "", "."])
def test_an_input_lies_inside_the_folder(pattern):
    with pytest.raises(ValueError, match=r"prepare: inputs\[0\]: expected a path or a pattern"):
        PrepareSpec("true", inputs=[pattern])

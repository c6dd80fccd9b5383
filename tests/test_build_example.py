"""The team in examples/build gives the same answer as one plain process, whoever is killed."""

import asyncio
import json
import os
import runpy
import shutil
import signal

import pytest

from sandbank_agent import Client
from sandbank_supervisor import Session
from sandbank_supervisor.specs.team import load_team
from support.command import ROOT, Sandbank
from support.processes import reader_of
from support.programs import require
from support.relay import until

EXAMPLE = ROOT / "examples/build"


@pytest.fixture(scope="module")
def compiler():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FOLDER", raising=False)
        return runpy.run_path(str(EXAMPLE / "compiler.py"))


@pytest.fixture(scope="module")
def expected(compiler, tmp_path_factory):
    jobs = load_team(EXAMPLE / "team.toml").jobs
    modules = {job.title: compiler["parse"](job.title) for job in jobs}
    offers = {title: compiler["interface"](trees) for title, trees in modules.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("out"))
        return {
            job.title: compiler["build"](
                job.title, modules[job.title], {title: offers[title] for title in job.after}
            )
            for job in jobs
        }


def test_the_team_builds_what_one_process_builds(tmp_path, expected):
    run = Sandbank(tmp_path)("run", EXAMPLE, "--json", env={"FOLDER": ""})
    assert run.returncode == 0, run.stderr
    assert "12 jobs: 12 succeeded" in run.stderr
    assert {job["title"]: job["result"] for job in json.loads(run.stdout)["jobs"]} == expected


@pytest.mark.parametrize("restarts", [0, 1])
async def test_a_killed_worker_holds_nobody_up(
    restarts, compiler, expected, sandbank_relay, tmp_path, monkeypatch
):
    require("bwrap")
    source = tmp_path / "source"
    for title in expected:
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(compiler["SOURCE"] / title, source / title, ignore=caches)
    monkeypatch.setenv("FOLDER", str(source))
    team = load_team(EXAMPLE / "team.toml")
    # With leases that outlast the test, only the death itself can free what the victim holds.
    program = shutil.copytree(EXAMPLE, tmp_path / "example") / "worker.py"
    assert "connect()" in program.read_text()
    program.write_text(program.read_text().replace("connect()", "connect(lease=600)"))
    (spec,) = team.specs(program.parent)

    def worker(name):
        return spec.replace(name=name, replicas=None, restarts=restarts)

    # The first worker gets stuck reading this module, as it builds xml/etree.
    trap = source / "xml/etree/ElementPath.py"
    module = trap.rename(tmp_path / "module")
    os.mkfifo(trap)

    url, token = sandbank_relay.url, sandbank_relay.admin_token
    async with Session(relay=url, admin_token=token, home=tmp_path / "home") as session:
        with Client(url=url, session_id=session.id, token=token) as watcher, open(trap, "r+b", 0):

            def both_wait():
                agents = watcher.call("session.agents")["agents"]
                waits = {(w["kind"], w["agent"]) for each in agents for w in each["waitingFor"]}
                return waits >= {("lock", "victim"), ("answer", "victim")}

            await session.add_jobs(team.jobs)
            await session.spawn_all([worker("victim")])
            pid = await asyncio.to_thread(until, lambda: reader_of(trap), 60)
            module.replace(trap)
            await session.spawn_all([worker("second"), worker("third")])
            await asyncio.to_thread(until, both_wait, 60)
            (held,) = [job for job in await session.list_jobs() if job.title == "xml/etree"]
            assert (held.state, held.holder) == ("claimed", "victim")

            seen = watcher.call("events.read", limit=1000)["cursor"]
            os.kill(pid, signal.SIGKILL)
            completions = await session.wait_all(60)
            events = watcher.call("events.read", after=seen, limit=1000)["events"]
            manifest = await session.context.get("manifest/xml")

    jobs = await session.list_jobs()
    assert {job.title: job.result for job in jobs} == expected
    assert {job.title for job in jobs if job.attempt > 1} == {"xml/etree"}
    assert manifest == {title: expected[title] for title in expected if title.startswith("xml/")}
    statuses = [completion.status for completion in completions]
    assert statuses == ["success" if restarts else "failure", "success", "success"]

    def happened(kind, **data):
        return any(e["kind"] == kind and data.items() <= e["data"].items() for e in events)

    assert happened("lock.released", name="xml", reason="holder_gone")
    assert happened("message.replied") if restarts else happened("activity", type="builder_gone")

"""`after`, and the `check` on everyone's merged work."""

import json
import subprocess

import pytest

from sandbank_supervisor import AgentSpec, Session, SessionEnded

TEAM = """
check = "cat left right both daemon; test -e extra && echo unwanted > made-by-check"
{workspace}
[agents.last]
after = ["build"]
command = "cat left right > both; {extra}"
[agents.build]
replicas = 2
command = 'if [ $SANDBANK_REPLICA = 1 ]; then echo L > left; else echo R > right; fi'
[agents.helper]
daemon = true
command = "echo D > daemon; sandbank-agent send last ready; sleep 600"
"""


def git(folder, *words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True)


@pytest.mark.parametrize("workspace", ["", "[workspace]"])
def test_the_check_sees_the_tree_that_becomes_the_branch(sandbank, team, workspace):
    team(TEAM.format(workspace=workspace, extra="sandbank-agent recv --wait 60; touch extra"))
    git(sandbank.folder, "init", "-q")
    git(sandbank.folder, "add", ".")
    git(sandbank.folder, "commit", "-qm", "Begin")

    run = sandbank.here("run", "--json")

    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert [agent["name"] for agent in report["agents"]] == ["last", "build-1", "build-2", "helper"]
    assert report["check"]["passed"] and report["check"]["summary"].split() == list("LRLRD")
    assert sandbank.here("branch", "--name", "done").returncode == 0
    files = git(sandbank.folder, "ls-tree", "--name-only", "done").split()
    assert files == ["both", "daemon", "extra", "left", "right", "team.toml"]


def test_a_failed_check_fails_a_run_whose_agents_all_succeeded(sandbank, team):
    team(TEAM.format(workspace="", extra="sandbank-agent recv --wait 60"))
    run = sandbank.here("run")
    assert run.returncode == 1
    assert "last: success" in run.stdout and "The check of the merged work failed" in run.stdout


async def test_an_agent_does_not_start_after_one_that_failed(tmp_path):
    team = [
        AgentSpec("slow", "sleep 600"),
        AgentSpec("build", "exit 1"),
        AgentSpec("test", "touch ran", after=["slow", "build"]),
        AgentSpec("deploy", "touch ran", after=["test"]),
    ]
    async with Session(["local"], home=tmp_path) as session:
        *_, test, deploy = await session.spawn_all(team)
        assert (await deploy.wait()).reason == "prerequisite_failed"
    assert test.completion.summary == "the agent comes after 'build', which did not succeed"
    assert not (test.files / "ran").exists()


async def test_waiting_for_mail_from_an_agent_that_comes_later_is_a_stall(tmp_path, impatient):
    first = "python3 -c 'import sandbank_agent; next(iter(sandbank_agent.Client().messages()))'"
    async with Session(["local"], home=tmp_path, on_deadlock="fail") as session:
        await session.spawn_all([AgentSpec("a", first), AgentSpec("b", "true", after=["a"])])
        with pytest.raises(SessionEnded, match="'b' waits for 'a' to complete"):
            await session.wait_all()


@pytest.mark.parametrize(
    ("after", "complaint"),
    [("typo", "no agent 'typo'"), ("d", "is a daemon"), ("b", "none of them could start")],
)
def test_an_order_that_cannot_be_met_is_refused(sandbank, team, after, complaint):
    team(f"""
        agents.a = {{ command = "true", after = ["{after}"] }}
        agents.b = {{ command = "true", after = ["a"] }}
        agents.d = {{ command = "true", daemon = true }}
    """)
    run = sandbank.here("run")
    assert run.returncode == 2 and complaint in run.stderr

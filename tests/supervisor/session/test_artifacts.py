"""Files that agents keep for the user, and hand to each other."""

import os

import pytest

from sandbank_supervisor import AgentSpec, Session, artifacts
from sandbank_supervisor.agents import Policy
from support.agents import python
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.command import Sandbank
from support.models import MODELS, Call, ModelServer, turns


@pytest.fixture(params=["bubblewrap", "e2b"])
def anywhere(request):
    with E2B() as cloud, loopback_only(cloud.env):
        yield request.param


async def test_one_agent_waits_for_a_file_that_another_hands_over(anywhere):
    giver = """
        mkdir sub && cd sub && head -c 3000000 /dev/urandom > tool && chmod +x tool &&
        sandbank-agent artifact put tool bin/tool && sha256sum < tool && mv tool ../kept.bin
    """
    taker = (
        "sandbank-agent artifact get bin/tool new/t --wait 60 && [ -x new/t ] && sha256sum <new/t"
    )
    async with Session([anywhere]) as session:
        team = [AgentSpec("taker", taker), AgentSpec("giver", giver, artifacts=["*.bin"])]
        await session.spawn_all(team)
        taken, given = await session.wait_all()
    assert (taken.status, given.status) == ("success", "success"), (taken, given)
    assert taken.summary == given.summary
    kept = session.folder / "artifacts"
    assert (kept / "kept.bin").read_bytes() == (kept / "bin/tool").read_bytes()


async def test_what_cannot_be_moved_is_refused_with_the_cause(session, monkeypatch):
    monkeypatch.setattr(artifacts, "MAX_BYTES", 10)
    source = """
        from sandbank_agent import ArtifactRefused
        open("small", "w").write("x"), open("large", "w").write("x" * 11)
        agent.put_artifact("small", "a")
        for path, name in [
            ("missing", "b"), (".", "b"), ("large", "b"), ("small", "../b"), ("small", "a/b"),
            ("small", ".GIT/config"),
        ]:
            try:
                agent.put_artifact(path, name)
            except ArtifactRefused as error:
                print(error)
        try:
            agent.get_artifact("b", "b", wait=0.1)
        except TimeoutError as error:
            print(error)
    """
    lines = (await (await session.spawn("a", python(source))).wait()).summary.splitlines()
    causes = [
        "has no",
        "not a regular file",
        "cannot be larger",
        "relative path",
        "both file and folder",
    ]
    for line, cause in zip(lines, [*causes, "relative path", "no artifact 'b'"], strict=True):
        assert cause in line
    assert os.listdir(session.folder / "artifacts") == ["a"]


async def test_a_later_attempt_replaces_the_agents_own_artifacts(session):
    build = "if [ -e app ]; then echo whole > app; else echo half > app; kill -9 $$; fi"
    agent = await session.spawn("build", build, artifacts=["app"], restarts=1)
    assert (await agent.wait(60)).status == "success"
    kept = session.folder / "artifacts"
    assert (os.listdir(kept), (kept / "app").read_text()) == (["app"], "whole\n")


async def test_a_models_policy_covers_the_paths_of_artifacts(session, monkeypatch):
    calls = [
        Call("Bash", command="mkdir out; echo public > out/a; echo private > secret"),
        Call("PutArtifact", path="secret", name="leak"),
        Call("PutArtifact", path="out/a", name="a"),
        Call("GetArtifact", name="a", path="secret"),
        Call("GetArtifact", name="a", path="out/b"),
    ]
    with ModelServer(turns({"Go": [*calls, "Done."]})) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        policy = Policy(readable_paths=["out"], writable_paths=["out"])
        agent = await session.spawn("a", model=MODELS["anthropic"], prompt="Go.", policy=policy)
        assert (await agent.wait()).summary == "Done."
    assert os.listdir(session.folder / "artifacts") == ["a"]
    assert [(agent.files / name).read_text() for name in ("out/b", "secret")] == [
        "public\n",
        "private\n",
    ]


def test_ignored_outputs_are_kept_and_fetched_without_loss(tmp_path):
    sandbank = Sandbank(tmp_path)
    (sandbank.folder / ".gitignore").write_text("dist/\n")
    (sandbank.folder / "team.toml").write_text("""
        providers = ["local"]
        [agents.build]
        replicas = 2
        artifacts = ["dist/**"]
        command = '''
        mkdir -p dist/deep; echo same > dist/deep/.same; echo $SANDBANK_REPLICA > dist/own
        ln -s /etc/passwd dist/link; echo no > other; exit 1'''
    """)
    assert sandbank.here("run").returncode == 1

    out = tmp_path / "out"
    assert sandbank.here("artifacts", "--to", out).returncode == 0
    files = {str(p.relative_to(out)): p.read_text() for p in out.rglob("*") if p.is_file()}
    assert files.pop("dist/deep/.same") == "same\n"
    assert "dist/own" in files and sorted(files.values()) == ["1\n", "2\n"]

    (out / "dist/own").write_text("mine")
    assert "exists with other contents" in sandbank.here("artifacts", "--to", out).stderr
    assert (out / "dist/own").read_text() == "mine"

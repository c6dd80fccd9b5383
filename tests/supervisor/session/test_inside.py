"""What an agent finds in its sandbox."""

import json
import os
import subprocess
import sys

import pytest

from sandbank_supervisor import Session
from sandbank_supervisor.workspace import limits
from support.agents import python
from support.programs import require


@pytest.fixture
async def jailed():
    require("bwrap")
    async with Session(["bubblewrap"]) as session:
        yield session


async def test_websocket_works_with_the_network_off(jailed):
    source = """
        import socket
        agent.send("orchestrator", "hello")
        agent.complete(result=[agent.transport, [name for _, name in socket.if_nameindex()]])
    """
    transport, interfaces = (await (await jailed.spawn("w", python(source))).wait()).result
    assert transport == "websocket"
    assert "lo" in interfaces
    assert not [name for name in interfaces if name.startswith(("eth", "en", "wl"))]


async def test_plain_curl_works_with_the_network_off(jailed):
    require("curl")
    call = {"jsonrpc": "2.0", "id": 1, "method": "sandbox.complete", "params": {"result": "curl"}}
    line = (
        'curl -fsS "$SANDBANK_RELAY_URL/rpc" -H "X-Session-Id: $SANDBANK_SESSION_ID" '
        '-H "X-Sandbox-Name: $SANDBANK_SANDBOX_NAME" -H "X-Auth-Token: $SANDBANK_AUTH_TOKEN" '
        f"-d '{json.dumps(call)}'"
    )
    assert (await (await jailed.spawn("w", line, network=False)).wait()).result == "curl"


async def test_an_agent_holds_only_its_own_token_and_the_variables_passed(provider, monkeypatch):
    monkeypatch.setenv("SANDBANK_ADMIN_TOKEN", "made-up-admin-token")
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("KEPT_BACK", "made-up-key")
    source = """
        from sandbank_agent import Forbidden
        try:
            agent.call("session.register", name="friend", sandboxId="x")
        except Forbidden:
            agent.complete(result=dict(os.environ))
    """
    async with Session([provider]) as session:
        options = {"env": {"MODE": "fast"}, "pass_env": ["PASSED", "NOT_SET_ANYWHERE"]}
        env = (await (await session.spawn("w", python(source), **options)).wait()).result
    assert (env["MODE"], env["PASSED"], env["SANDBANK_SESSION_ID"]) == ("fast", "yes", session.id)
    assert "made-up" not in str(env)
    assert [name for name in env if "TOKEN" in name] == ["SANDBANK_AUTH_TOKEN"]


async def test_a_worker_imports_the_users_packages_and_reads_mounts(each_session, tmp_path):
    write(tmp_path, {"job/mine/__init__.py": "N = 7", "data/input": "mounted"})
    source = f"""
        import hypothesis, mine, sandbank_relay
        print(mine.N, hypothesis.__name__, open({str(tmp_path / "data/input")!r}).read())
        open("output", "w").close()
    """
    agent = await each_session.spawn(
        "w", python(source), files=tmp_path / "job", mounts=[tmp_path / "data"]
    )
    assert (await agent.wait()).summary == "7 hypothesis mounted"
    assert (agent.files / "output").exists()
    assert not (tmp_path / "job/output").exists()


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def git(folder, *arguments):
    subprocess.run([require("git"), *arguments], cwd=folder, check=True, capture_output=True)


async def copy_of(session, folder):
    agent = await session.spawn("w", "true", files=folder)
    assert (await agent.wait()).status == "success"
    paths = (p.relative_to(agent.files) for p in agent.files.rglob("*") if not p.is_dir())
    return {str(path) for path in paths if ".git" not in path.parts}


IGNORES = {".gitignore": "\ufeff*.log\r\nbuild/\r\n!\r\n/top\r\n", "sub/.gitignore": "!keep.log"}
KEPT = ["a.py", "ü ñ.txt", ".env.example", "sub/keep.log", "sub/top", "sub/build"]
LEFT = [".env", ".env.local", "sub/.ENV", "x.log", "sub/y.log", "build/out", "top"]


@pytest.mark.parametrize("place", ["no repository", "repository", "inside one", "ignored by one"])
async def test_the_copy_leaves_out_secrets_and_what_git_ignores(session, tmp_path, place):
    job = tmp_path / "outer/deep/job"
    write(job, dict.fromkeys(KEPT + LEFT, "") | IGNORES)
    if place != "no repository":
        git(job if place == "repository" else tmp_path / "outer", "init")
    if place == "ignored by one":
        write(tmp_path, {"outer/.gitignore": "deep/"})
    assert await copy_of(session, job) == {*KEPT, *IGNORES}


async def test_the_copy_follows_git_on_tracked_files_parents_and_nested_repositories(
    session, tmp_path
):
    repo = tmp_path / "repo"
    write(repo, {".gitignore": "*.log", "job/lib/.gitignore": "*.o"})
    write(repo / "job", dict.fromkeys(["tracked.log", "other.log", "lib/a.c", "lib/a.o"], ""))
    git(repo, "init")
    git(repo, "add", "-f", "job/tracked.log")
    git(repo / "job/lib", "init")
    assert await copy_of(session, repo / "job") == {"tracked.log", "lib/.gitignore", "lib/a.c"}


async def test_the_copy_keeps_links_and_modes_and_skips_pipes_and_our_own_data(session, tmp_path):
    write(tmp_path, {"run.sh": "", ".env": "KEY=made-up"})
    (tmp_path / "run.sh").chmod(0o755)
    (tmp_path / "link").symlink_to(".env")
    os.mkfifo(tmp_path / "pipe")
    assert await copy_of(session, tmp_path) == {"run.sh", "link"}
    copy = session.agents[0].files
    assert os.access(copy / "run.sh", os.X_OK)
    assert not (copy / "link").exists()


@pytest.mark.parametrize("home", ["", "me/"], ids=["the home folder", "its parent"])
async def test_the_copy_leaves_out_what_is_hidden_in_the_home_folder(
    session, tmp_path, monkeypatch, home
):
    job = tmp_path / "job"
    monkeypatch.setenv("HOME", str(job / home))
    write(job / home, dict.fromkeys([".ssh/key", ".netrc", "a.py", "sub/.flake8"], ""))
    assert await copy_of(session, job) == {f"{home}a.py", f"{home}sub/.flake8"}


async def test_a_folder_past_the_limit_fails_with_the_way_out(session, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 2)
    write(tmp_path / "job", dict.fromkeys("abc", ""))
    agent = await session.spawn("w", "true", files=tmp_path / "job")
    assert "List the large files in .gitignore" in (await agent.wait()).summary


def test_importing_the_package_loads_no_relay():
    source = "import sys, sandbank_supervisor; print({'uvicorn', 'pydantic'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "set()\n"

"""The real Claude Code in a remote sandbox, on the stand-in for E2B."""

import json
import os
import sys

import pytest

from sandbank_supervisor import Session, SupervisorError, run_agent
from sandbank_supervisor.agents.claude.access import program
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.clouds.sbx import Sbx
from support.models import KEY, Call


@pytest.fixture
def cloud(server):
    with E2B() as cloud, loopback_only(cloud.env):
        yield cloud
        assert not cloud.machines


async def test_it_edits_and_sends_mail_and_never_has_the_key(cloud, server, project, caplog):
    replies = [
        Call("Bash", command="sed -i s/tpyo/typo/ note.txt; env; cat ~/.sandbank/env"),
        Call("mcp__sandbank__SendMessage", to="orchestrator", message="it is mended"),
        "Mended.",
    ]
    server.script = lambda _: replies.pop(0)
    claude = {"runner": "claude-code", "model": "claude-sonnet-4-6", "prompt": "Mend it."}
    claude["pass_env"] = ["https_proxy", "no_proxy"]
    claude["network"] = ["example.com"]  # So the relay, too, is reached through the supervisor.
    image = {"PATH": f"{program().parent}:{os.path.dirname(sys.executable)}:{os.defpath}"}
    async with Session(["e2b"]) as session:
        coder = await session.spawn("coder", **claude, files=project, env=image)
        bare = await session.spawn("bare", **claude, env={"PATH": os.defpath})
        assert (await coder.wait()).summary == "Mended.", coder.log.read_text()
        assert "needs the program `claude`: put it in the `image`" in (await bare.wait()).summary
    assert (coder.files / "note.txt").read_text() == "a typo\n"
    assert "it is mended" in repr(session.unread)
    seen = json.dumps(server.requests[-1].body)
    assert "ANTHROPIC_API_KEY=sandbank-" in seen and KEY not in seen
    assert "can reach only these hosts: example.com" in seen
    assert "Asking again" not in caplog.text


async def test_one_call_on_sbx_has_the_folder_and_the_login_of_sbx(server, project, monkeypatch):
    replies = [Call("Bash", command="sed -i s/tpyo/typo/ note.txt; cat ~/.flags"), "Mended."]
    server.script = lambda _: replies.pop(0)
    login = {name: os.environ[name] for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY")}
    for name in login:
        monkeypatch.delenv(name)
    with Sbx() as sbx, loopback_only(sbx.env):
        proxy = {name: os.environ[name] for name in ("https_proxy", "no_proxy")}
        sbx.give_claude(PATH=f"{program().parent}:{os.defpath}", **login, **proxy)
        options = {"sandbox": "sbx", "image": "mine", "model": "claude-sonnet-4-6"}
        result = await run_agent("Mend it.", project, **options)
        assert not sbx.machines
    assert (result.error, result.text) == (None, "Mended.")
    assert (project / "note.txt").read_text() == "a typo\n"
    assert f"--template=mine\\nclaude\\n{project}" in json.dumps(server.requests[-1].body)


async def test_one_call_needs_a_sandbox_that_has_the_folder(project):
    with pytest.raises(SupervisorError, match="e2b cannot work directly in a folder"):
        await run_agent("Mend it.", project, sandbox="e2b")

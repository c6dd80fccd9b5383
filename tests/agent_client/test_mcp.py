"""`sandbank-agent mcp`, driven by the official client."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from support.relay import clean_environment, until, with_constants

COMMAND = [sys.executable, "-m", "sandbank_agent"]


class Tools:
    def __init__(self, client):
        self.client, self.used = client, set()

    async def __call__(self, name, fails=False, **arguments):
        self.used.add(name)
        result = await self.client.call_tool(name, arguments)
        [content] = result.content
        assert result.is_error == fails, content.text
        return json.loads(content.text) if content.text.startswith("{") else content.text

    async def cancelled(self, name, **arguments):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(self(name, **arguments), 0.3)
        await self("ListAgents")  # the server has read the cancellation


@pytest.fixture
def serve(sandbank, tmp_path):
    @asynccontextmanager
    async def serve(name, **variables):
        env = sandbank.env(name) | variables
        server = StdioServerParameters(
            command=COMMAND[0], args=[*COMMAND[1:], "mcp"], env=env, cwd=tmp_path
        )
        async with Client(server) as client:
            yield Tools(client)

    return serve


def locks(sandbank):
    return [lock["name"] for lock in sandbank.orchestrator.call("lock.list")["locks"]]


async def test_two_clients_converse_and_use_every_tool(serve, sandbank):
    async with serve("ann") as ann, serve("bob") as bob:
        team = await ann("ListAgents")
        assert (team["you"], [a["name"] for a in team["agents"]]) == ("ann", ["ann", "bob"])
        assert "bob" in await ann("SendMessage", to="bop", message="hi", fails=True)
        await ann("SendMessage", to="bob", message="hello", type=None, steer=None)
        await ann("SendMessage", to="bob", message={"n": 1}, steer=True)
        assert re.findall(r">\n(.*)\n</", await bob("Wait")) == ['{"n":1}', '"hello"']

        asking = asyncio.create_task(ann("Ask", to="bob", message="which port?"))
        [id] = re.findall('question_id="(.*?)"', await bob("Wait", timeout=9999))
        await bob("Reply", question_id=int(id), message=8080)
        assert await asking == '<reply from="bob">\n8080\n</reply>'
        assert await bob("Wait", timeout=0) == "No mail yet."

        stored = await ann("ContextSet", key="plan", value=[1], if_version=0)
        assert await bob("ContextGet", key="plan") == {"value": [1], **stored}
        assert "version" in await bob("ContextSet", key="plan", value=2, if_version=0, fails=True)
        misspelt = await bob("ContextSet", key="plan", value=2, ifVersion=0, fails=True)
        assert "ifVersion: no such parameter" in misspelt
        assert (await bob("ContextGet", key="plan", added_by_the_client=1))["value"] == [1]
        await ann("ContextSet", key="big", value="<message>" * 9000)
        big = await bob("ContextGet", key="big")
        assert len(big) < 7000 and "<message>" not in big
        saved = Path(re.search('whole="(.*?)"', big)[1])
        assert saved.parent.match(".sandbank/output")
        assert json.loads(saved.read_text())["value"] == "<message>" * 9000
        assert await bob("ContextKeys", prefix="p") == {"keys": ["plan"]}

        held = await ann("Lock", path="src")
        assert (await ann("Lock", path="./src/"))["fence"] == held["fence"]
        await ann("Lock", path="src/a.py", timeout=0)
        assert "'ann' holds it" in await bob("Lock", path="src/b.py", timeout=0, fails=True)
        await ann("Unlock", path="src")
        await bob("Lock", path="src/b.py", timeout=None)
        assert "src/a.py" in await ann("Unlock", path="src", fails=True)

        first = (await ann("AddJob", title="build", payload={"n": 1}))["id"]
        await ann("AddJob", title="ship", after=[first])
        claimed = await bob("ClaimJob")
        assert claimed["job"] == {"id": first, "title": "build", "payload": {"n": 1}, "attempt": 1}
        assert await bob("ClaimJob") == claimed
        await bob("FinishJob", status="retry")
        assert (await bob("ClaimJob"))["job"]["attempt"] == 2
        await bob("FinishJob", status="failure", result="no compiler")
        assert [job["state"] for job in (await ann("ListJobs"))["jobs"]] == ["failure", "cancelled"]
        assert await ann("ClaimJob") == {"job": None}

        await bob("Complete", summary="done", result=7)
        assert "stands: success" in await bob("Complete", status="failure", fails=True)
        assert sandbank.orchestrator.wait_for("bob").result == 7
        assert "completed" in await ann("Ask", to="bob", message="more?", fails=True)
        listed = (await ann.client.list_tools()).tools
        need_a_supervisor = {"PutArtifact", "GetArtifact"}
        assert {tool.name for tool in listed} == ann.used | bob.used | need_a_supervisor
        assert all(tool.description for tool in listed)
        harmless = {tool.name for tool in listed if tool.annotations.read_only_hint}
        assert harmless == {"ListAgents", "ContextGet", "ContextKeys", "ListJobs"}
    assert locks(sandbank) == []
    assert [agent.pending for agent in sandbank.orchestrator.agents()] == [0, 0]


async def test_a_cancelled_call_loses_nothing(serve, sandbank, lead):
    async with serve("worker") as worker:
        await worker.cancelled("Wait")
        lead.send("worker", "note", "for the hook")
        event = '{"hook_event_name": "PostToolUse"}'
        env = clean_environment(**sandbank.env("worker"))
        options = {"input": event, "env": env, "text": True}
        until(lambda: "for the hook" in subprocess.check_output([*COMMAND, "hook"], **options))
        assert await worker("Wait", timeout=0) == "No mail yet."

        await worker.cancelled("Ask", to="lead", message="well?")
        assert "No reply yet" in await worker("Ask", to="lead", message="well?", timeout=0)
        [question] = lead.recv()
        question.reply("yes")
        assert '"yes"' in await worker("Ask", to="lead", message="well?")

        with lead.lock("src"):
            await worker.cancelled("Lock", path="src")
        until(lambda: not locks(sandbank))

        lead.add_job("second", after=lead.add_job("first"))
        jobs = lead.jobs()
        first = next(jobs)
        await worker.cancelled("ClaimJob")
        first.finish()
        job = (await worker("ClaimJob"))["job"]
        assert (job["title"], job["attempt"]) == ("second", 1)


async def test_completing_does_not_wait_for_the_check_of_the_work(serve, sandbank):
    token = "the-token-of-a-checked-agent"
    about = {"name": "checked", "sandboxId": "box", "token": token, "reviewed": True}
    sandbank.orchestrator.call("session.register", **about)
    async with serve("other", SANDBANK_SANDBOX_NAME="checked", SANDBANK_AUTH_TOKEN=token) as agent:
        assert "checked once you exit" in (await agent("Complete", summary="done"))["next"]
    proposal = sandbank.orchestrator.call("sandbox.proposal", name="checked")["proposal"]
    assert proposal["summary"] == "done"


def test_a_cancellation_that_crosses_the_result_and_a_signal(sandbank, lead, pending):
    env = clean_environment(**sandbank.env("worker"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    slow_crossing = {"sandbank_agent.mcp.mail.CROSSING": 60}  # The test may be held up.
    code = with_constants(slow_crossing, "import sandbank_agent.__main__")
    with subprocess.Popen([sys.executable, "-c", code, "mcp"], env=env, **pipes) as server:

        def send(method, id=None, **params):
            request = {"jsonrpc": "2.0", "method": method, "params": params}
            print(json.dumps(request | ({"id": id} if id else {})), file=server.stdin, flush=True)
            return id and server.stdout.readline()

        about = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        send("initialize", 1, protocolVersion="2025-06-18", **about)
        send("notifications/initialized")
        lead.send("worker", "note", "crossed")
        assert "crossed" in send("tools/call", 2, name="Wait")
        send("notifications/cancelled", requestId=2)
        assert "crossed" in send("tools/call", 3, name="Wait")
        send("tools/call", 4, name="Lock", arguments={"path": "src"})
        assert locks(sandbank) == ["src"]
        server.terminate()
        assert server.wait(20) == 143
    assert (locks(sandbank), pending()) == ([], 0)

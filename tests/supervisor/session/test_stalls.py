"""A run in which every agent waits for ever is named a stall. Nothing else is."""

import asyncio
import shlex
import sys
import textwrap
from contextlib import suppress

import pytest

from sandbank_relay.methods import deadlocks
from sandbank_supervisor import AgentSpec, JobSpec, Session, SessionEnded, SubagentType
from sandbank_supervisor.policy import Person
from support.command import Sandbank
from support.waiting import eventually

pytestmark = pytest.mark.usefixtures("impatient")

PRELUDE = """
import asyncio, signal, subprocess, threading, time
from concurrent.futures import ThreadPoolExecutor
from sandbank_agent import Client, connect
agent = Client(lease=20)  # A stall with a lock or a job is named after the first renewal.
def listen():
    return next(agent.messages())
def wake():
    agent.send(agent.name, "go")
async def alisten(agent):
    return await anext(agent.messages())
"""
WORK = 2.5
"""Seconds. A stall is named 1.6 s after it begins, with the fixture `impatient`."""


def python(body):
    return f"python3 -c {shlex.quote(PRELUDE + textwrap.dedent(body))}"


def asynchronous(body):
    body = textwrap.indent(textwrap.dedent(body), " " * 4)
    return python(f"async def main(agent):\n{body}\nasyncio.run(main(connect()))")


def over_mcp(tool, **arguments):
    """An agent that makes one call of `sandbank-agent mcp`, as a model's host would."""
    program = f"""
        import asyncio, os, sys
        from mcp import Client, StdioServerParameters
        async def main():
            args = ["-m", "sandbank_agent", "mcp"]
            server = StdioServerParameters(command=sys.executable, args=args, env=dict(os.environ))
            async with Client(server) as client:
                await client.call_tool({tool!r}, {arguments!r})
        asyncio.run(main())
    """
    return f"{sys.executable} -c {shlex.quote(textwrap.dedent(program))}"


async def outcome(command, *others, **options):
    """The status of the agent `lead`, in a session that fails at a stall."""
    async with Session(["local"], on_deadlock="fail", timeout=100) as session:
        agent, *_ = await session.spawn_all([AgentSpec("lead", command, **options), *others])
        with suppress(SessionEnded):
            await agent.wait()
    return "stalled" if "has stalled" in agent.completion.summary else agent.completion.status


async def outcomes(commands):
    return dict(zip(commands, await asyncio.gather(*map(outcome, commands.values())), strict=True))


async def test_a_stall_is_named_with_what_each_kind_of_agent_waits_for():
    commands = {
        "blocking": python("listen()"),
        "tasks": asynchronous("await asyncio.gather(alisten(agent), agent.wait_for('blocking'))"),
        "threads": python("ThreadPoolExecutor().submit(listen).result()"),
        "holder": python("""
            with agent.lock("src"):
                for job in agent.jobs():
                    agent.wait_for("mcp")
        """),
        "shell": "answer=$(sandbank-agent ask holder plan); echo $answer",
        "reader": "sandbank-agent recv --wait inf | cat",
        "mcp": over_mcp("Wait"),
        "quitter": "true",
    }
    async with Session(["local"], on_deadlock="fail", timeout=100) as session:
        await session.add_jobs([JobSpec("only")])
        await session.spawn_all(AgentSpec(*each) for each in commands.items())
        async with asyncio.timeout(60):
            while (await session.list_jobs())[0].state != "claimed":
                await asyncio.sleep(0.05)
        await session.spawn("worker", "sandbank-agent job run -- true")
        await session.spawn("locker", "sandbank-agent lock src -- true")
        with pytest.raises(SessionEnded, match="the run has stalled") as caught:
            await session.wait_all()
    assert set(str(caught.value).rpartition(": ")[2].split("; ")) == {
        "'blocking' waits for mail",
        "'tasks' waits for mail",
        "'tasks' waits for 'blocking' to complete",
        "'threads' waits for mail",
        "'holder' waits for 'mcp' to complete",
        "'shell' waits for 'holder' to answer 'plan'",
        "'reader' waits for mail",
        "'mcp' waits for mail",
        "'worker' waits for a job",
        "'locker' waits for 'holder' to free the lock 'src'",
    }


async def test_an_agent_that_works_beside_its_wait_is_no_stall():
    commands = {
        "thread": python(f"threading.Timer({WORK}, wake).start(); listen()"),
        "task": asynchronous(f"""
            listening = asyncio.create_task(alisten(agent))
            await asyncio.sleep({WORK})
        """),
        "executor": asynchronous(f"""
            listening = asyncio.create_task(alisten(agent))
            await asyncio.to_thread(time.sleep, {WORK})
        """),
        "child": python(f"""
            subprocess.Popen("sleep {WORK}; sandbank-agent send lead go", shell=True)
            listen()
        """),
        "shell": f"(sleep {WORK}; sandbank-agent send lead go) & sandbank-agent recv --wait inf",
    }

    commands["server"] = asynchronous(f"""
        server = await asyncio.start_server(lambda *_: wake(), "127.0.0.1", 0)
        port = server.sockets[0].getsockname()[1]
        visit = f"sleep {WORK}; echo >/dev/tcp/127.0.0.1/{{port}}"
        subprocess.run(["setsid", "--fork", "bash", "-c", visit])  # No longer one of its processes.
        await alisten(agent)
    """)
    assert await outcomes(commands) == dict.fromkeys(commands, "success")


async def test_a_wait_that_ends_by_itself_is_no_stall():
    commands = {
        "wait": f"sandbank-agent recv --wait {WORK}",
        "timeout(1)": f"timeout {WORK} sandbank-agent recv --wait inf; true",
        "wait_for": asynchronous(f"""
            await asyncio.wait([asyncio.create_task(alisten(agent))], timeout={WORK})
        """),
        "second wait": asynchronous(f"""
            listening = asyncio.create_task(alisten(agent))
            await agent.call("context.changes", wait={WORK * 1000})
        """),
        "delayed mail": python(f"wake(); listen().retry(delay={WORK}); listen()"),
        "mcp": over_mcp("Wait", timeout=WORK),
    }
    holder = python(f"""
        agent.call("lock.acquire", name="src", ttl={WORK * 1000})  # Nobody renews it.
        agent.send("waiter", "locked")
        listen()
    """)
    waiter = python("listen()\nwith agent.lock('src'): agent.send('lead', 'done')")
    results, killed, lapsed = await asyncio.gather(
        outcomes(commands),
        outcome(python("listen()"), timeout=WORK),
        outcome(holder, AgentSpec("waiter", waiter)),
    )
    assert results == dict.fromkeys(commands, "success")
    assert (killed, lapsed) == ("failure", "success")


async def test_a_stall_counts_only_while_the_orchestrator_does_nothing_but_wait(caplog):
    async def service():
        async with Session(["local"]) as session:
            await session.spawn("worker", python("listen()"))
            with pytest.raises(TimeoutError):
                await session.wait_all(WORK)

    async def question(has_listener=False, **options):
        async with Session(["local"], **options) as session:
            if has_listener:
                session.on_message(lambda message: None)
            agent = await session.spawn("asker", "sandbank-agent ask orchestrator may-i")
            await asyncio.wait([waiting := asyncio.create_task(agent.wait())], timeout=WORK)
            waiting.cancel()

    async def listener():
        async def answer(message):
            await asyncio.sleep(WORK)
            await session.send("lead", "go")

        async with Session(["local"]) as session:
            session.on_message(answer)
            await session.spawn("lead", python("agent.send('orchestrator', 'help'); listen()"))
            await session.wait_all()

    class SlowPerson(Person):
        all_questions = True

        async def answer(self, agent, type, payload):
            await asyncio.sleep(60)

    questions = question(True), question(approvals="wait"), question(person=SlowPerson())
    await asyncio.gather(service(), listener(), *questions)
    assert caplog.messages == []


async def test_a_question_that_nobody_is_there_to_answer_is_a_stall():
    async with Session(["local"], on_deadlock="fail", timeout=100) as session:
        asker = await session.spawn("asker", "sandbank-agent ask orchestrator may-i")
        with pytest.raises(
            SessionEnded, match="'asker' waits for 'orchestrator' to answer 'may-i'"
        ):
            await asker.wait()


async def test_a_stall_under_a_task_is_named_once_and_the_run_goes_on(caplog, tmp_path):
    sandbank = Sandbank(tmp_path)
    types = {"deaf": SubagentType(command=python("listen()"))}
    async with Session(["local"], subagents=types, timeout=100, home=sandbank.home) as session:
        lead = await session.spawn("lead", "sandbank-agent task deaf Go.")
        waiting = asyncio.create_task(lead.wait())
        async with asyncio.timeout(60):
            while not caplog.messages:
                await asyncio.sleep(0.05)
        shown = ""
        async with asyncio.timeout(60):
            while "stalled" not in shown:  # The relay sees no wait between two of an agent's polls.
                shown = (await asyncio.to_thread(sandbank, "agents")).stdout
        assert [" ".join(line.split()) for line in shown.splitlines()[1:]] == [
            "lead stalled 0 waits for deaf-1 (task)",
            "deaf-1 stalled 0 waits for mail",
        ]
        await session.send("deaf-1", "go")
        assert (await waiting).status == "success"
    assert caplog.messages == [
        "Deadlock: the run has stalled, because every agent waits and nothing is on its way: "
        "'lead' waits for its Task 'deaf-1'; 'deaf-1' waits for mail\n"
        "The run keeps waiting. To stop it, press Ctrl-C or use `sandbank cancel`. "
        "If an agent should end when the others have ended, give it `daemon = true`."
    ]


async def test_a_stall_that_the_relay_lists_only_once_ends_nothing(monkeypatch):
    """A lock can expire after the relay has read who waits, and before it reads the locks."""
    is_in_flight, looks = deadlocks._is_anything_in_flight, []

    async def miss_once(*arguments):
        looks.append(bool(looks) and await is_in_flight(*arguments))
        return looks[-1]

    monkeypatch.setattr(deadlocks, "_is_anything_in_flight", miss_once)
    async with Session(["local"], on_deadlock="fail", timeout=100) as session:
        agent = await session.spawn("lead", python("wake(); listen().retry(delay=300); listen()"))
        waiting = asyncio.create_task(agent.wait())
        await eventually(lambda: len(looks) >= 3 or waiting.done())
        await session.send("lead", "go")
        assert (await waiting).status == "success"

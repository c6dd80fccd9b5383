from sandbank_supervisor.agents import Policy
from sandbank_supervisor.agents.model import code_mode
from support.models import MODELS, Call, turns


async def run(session, server, *programs, **options):
    server.script = turns({"Work": [*(Call("run_code", code=code) for code in programs), "Done."]})
    agent = await session.spawn(
        "lead", model=MODELS["anthropic"], prompt="Work.", code_mode=True, **options
    )
    assert (await agent.wait(30)).summary == "Done."
    return agent, [str(result) for result in server.last().results]


async def test_code_calls_tools_through_the_policy(session, server):
    code = (
        "Write(file_path='out/a', content='fine')\n"
        "print('a log line')\n"
        "Write(file_path='b', content='not allowed')"
    )
    policy, tools = Policy(writable_paths=["out"]), ["Write", "AskUser"]
    agent, [result] = await run(session, server, code, policy=policy, tools=tools)
    assert "The policy refused" in result and "a log line" in result
    assert (agent.files / "out/a").read_text() == "fine" and not (agent.files / "b").exists()
    assert sorted(server.last().tools) == ["AskUser", "Fail", "run_code"]


async def test_code_is_kept_from_the_host_and_within_limits(session, server, project, monkeypatch):
    monkeypatch.setattr(code_mode, "SECONDS", 0.2)
    (project / "f").write_text("of the host")
    read = f"from pathlib import Path\nPath({str(project / 'f')!r}).read_text()"
    programs = [read, "import socket", "while True: pass", "'x' * 10**6"]
    _, (file, network, loop, long) = await run(session, server, *programs)
    assert "of the host" not in file and "Error" in file
    assert "socket" in network and "rror" in network
    assert "time limit" in loop
    assert "characters cut" in long and len(long) < code_mode.MAX_RESULT + 100

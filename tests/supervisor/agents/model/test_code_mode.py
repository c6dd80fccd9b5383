from sandbank_supervisor.agents import Policy
from sandbank_supervisor.agents.model import code_mode
from support.models import Call


async def run_code(run, server, *programs, **options):
    replies = [*(Call("run_code", code=code) for code in programs), "Done."]
    agent = await run(replies, code_mode=True, **options)
    assert agent.completion.summary == "Done."
    return agent, [str(result) for result in server.last().results]


async def test_code_calls_tools_through_the_policy(run, server):
    code = (
        "Write(file_path='out/a', content='fine')\n"
        "print('a log line')\n"
        "Write(file_path='b', content='not allowed')"
    )
    policy, tools = Policy(writable_paths=["out"]), ["Write", "AskUser"]
    agent, [result] = await run_code(run, server, code, policy=policy, tools=tools)
    assert "The policy refused" in result and "a log line" in result
    assert (agent.files / "out/a").read_text() == "fine" and not (agent.files / "b").exists()
    assert sorted(server.last().tools) == ["AskUser", "Fail", "run_code"]


async def test_code_replaces_a_file_only_after_reading_it(run, server, project):
    (project / "f").write_text("theirs")
    write = "Write(file_path='f', content='mine')"
    programs = write, f"await Read(file_path='f')\n{write}"
    _, (refused, written) = await run_code(run, server, *programs, files=project)
    assert "Read it" in refused and "bytes_written" in written


async def test_code_is_kept_from_the_host_and_within_limits(run, server, project):
    (project / "f").write_text("of the host")
    read = f"from pathlib import Path\nPath({str(project / 'f')!r}).read_text()"
    _, (file, network, long) = await run_code(run, server, read, "import socket", "'x' * 10**6")
    assert "of the host" not in file and "Error" in file
    assert "socket" in network and "rror" in network
    assert "characters cut" in long and len(long) < code_mode.MAX_RESULT + 100


async def test_code_that_never_ends_is_stopped(run, server, monkeypatch):
    monkeypatch.setattr(code_mode, "SECONDS", 0.2)
    _, [result] = await run_code(run, server, "while True: pass")
    assert "time limit" in result

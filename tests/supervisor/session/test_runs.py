"""Nothing is left running, and what stays on disk."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

from sandbank_supervisor import Session, SupervisorError
from sandbank_supervisor.runs import list_runs, remove_dead_sandboxes
from sandbank_supervisor.sandboxes import provider_named
from support.agents import AWAIT_MAIL
from support.waiting import eventually

SUPERVISOR = """
import asyncio, signal, sys
from sandbank_supervisor import Session

async def main():
    async with Session([sys.argv[1]]) as session:
        agent = await session.spawn("w", sys.argv[2])
        lines = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(lines)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
        if await lines.readline() == b"exception\\n":
            raise RuntimeError("a fault of the user's")

signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.run(main())
"""


@pytest.mark.parametrize("ending", ["normal", "exception", "SIGINT", "SIGTERM", "SIGKILL"])
async def test_no_process_outlives_the_supervisor(provider, sleepers, ending):
    line = f"echo kept | tee file; {sleepers.daemonised}; {sleepers.line}"
    with subprocess.Popen(
        [sys.executable, "-c", SUPERVISOR, provider, line],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as supervisor:
        try:
            await eventually(lambda: len(sleepers.pids()) == 2, 60)
            (run,) = list_runs()
            await eventually((run.folder / "agents/w/output.log").read_text)
            assert run.live
            if ending.startswith("SIG"):
                os.killpg(supervisor.pid, signal.Signals[ending])  # As a terminal does.
            else:
                os.write(supervisor.stdin.fileno(), f"{ending}\n".encode())
            status = supervisor.wait(30)
        finally:
            supervisor.kill()
        assert status == {"normal": 0, "exception": 1}.get(ending, -getattr(signal, ending, 0))
        if ending in ("SIGTERM", "SIGKILL"):
            await eventually(lambda: not sleepers.pids())
        assert sleepers.pids() == []
        assert b"Task" not in supervisor.stderr.read()
    assert not run.live
    assert (run.folder / "agents/w/files/file").read_text() == "kept\n"
    async with asyncio.timeout(30):
        while await provider_named(provider).list():
            await remove_dead_sandboxes()


async def test_cancelling_while_a_session_opens_or_closes_leaves_nothing(sleepers):
    opening = asyncio.create_task(Session(["local"]).__aenter__())
    await asyncio.sleep(0)
    opening.cancel()
    async with Session(["local"]) as session:
        await session.spawn("w", sleepers.line)
        await eventually(sleepers.pids)
        closing = asyncio.create_task(session.close())
        await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait([opening, closing])
        assert opening.cancelled() and closing.cancelled()
        assert (sleepers.pids(), [run.live for run in list_runs()]) == ([], [False, False])


async def test_two_runs_at_once_do_not_disturb_each_other(provider):
    line = f"{AWAIT_MAIL} >/dev/null; sandbank-agent context get whose"
    async with Session([provider]) as second:
        async with Session([provider]) as first:
            for number, session in enumerate([first, second]):
                await session.context.set("whose", number)
                await session.spawn("w", line)
            await first.send("w", "go")
            assert (await first.wait_for("w")).summary == "0"
        await remove_dead_sandboxes()
        await second.send("w", "go")
        assert (await second.wait_for("w")).summary == "1"


async def test_only_an_ended_run_of_a_known_format_is_removed(session, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").touch()
    deep = 'python3 -c \'import os\nfor _ in range(1100): os.mkdir("d"); os.chdir("d")\''
    line = f"ln -s {outside} link && mkdir -p shut/in && chmod 0 shut && {deep}"
    assert (await (await session.spawn("w", line)).wait()).status == "success"
    (run,) = list_runs()
    record = json.loads((run.folder / "run.json").read_text())
    assert (run.id, run.folder) == (session.id, session.folder)
    assert record["relayUrl"].startswith("http://127.0.0.1:")
    with pytest.raises(SupervisorError, match="still live"):
        run.remove()
    await session.close()

    (run.folder / "run.json").write_text(json.dumps({**record, "format": 2}))
    with pytest.raises(SupervisorError, match="has format 2"):
        run.remove()
    with pytest.raises(SupervisorError, match="has format 2"):  # It covers the agents' journals.
        await Session(["local"], resume=run.id).__aenter__()
    (run.folder / "run.json").write_text("damaged")
    list_runs()[0].remove()
    run.remove()
    assert not run.folder.exists()
    assert (outside / "file").exists()

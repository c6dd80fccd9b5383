"""A run whose disk fills up can be resumed once there is room again."""

import json
import subprocess
import sys

from support.programs import require

PROGRAM = """
import asyncio, json, pathlib, sys
from sandbank_supervisor import Session
from sandbank_supervisor.runs import list_runs
from sandbank_supervisor.session import lifecycle, link

disk = pathlib.Path(sys.argv[1])
COMMAND = f'''
    echo attempt >> notes
    [ $(wc -l < notes) = 2 ] && exec sandbank-agent recv --wait 10
    until [ -e {disk}/go ]; do sleep 0.05; done
    cat /dev/zero > {disk}/ballast'''

async def main():
    patience, link.PATIENCE = (lifecycle.RECORDING_PATIENCE, link.PATIENCE), 2
    async with Session(["local"], home=disk) as session:
        agent = await session.spawn("writer", COMMAND)
        await session.send("writer", "order", 17)
        # The relay's store is on the same disk, so the session has to give up on the relay.
        lifecycle.RECORDING_PATIENCE = 0.5
        (disk / "go").touch()
        first = await agent.wait()
    (disk / "ballast").unlink()
    lifecycle.RECORDING_PATIENCE, link.PATIENCE = patience
    state = list_runs(disk)[0].state
    async with Session(["local"], home=disk, resume=session.id) as session:
        agent = await session.spawn("writer", COMMAND)
        second = await agent.wait()
    notes = (agent.files / "notes").read_text()
    print(json.dumps([first.reason, state, second.status, second.summary, notes]))

asyncio.run(main())
"""


def test_an_agent_that_failed_on_a_full_disk_continues_with_its_files_and_mail(tmp_path):
    require("bwrap")
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", str(8 << 20), "--tmpfs", tmp_path]
    command = [*small_disk, "--die-with-parent", sys.executable, "-c", PROGRAM, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert done.returncode == 0, done.stderr
    reason, state, status, summary, notes = json.loads(done.stdout)
    assert (reason, state, status) == ("disk_full", "resumable", "success")
    assert [message["payload"] for message in json.loads(summary)] == [17]
    assert notes == "attempt\nattempt\n"

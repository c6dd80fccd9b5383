"""Making, finding and ending sandboxes, on the providers of this machine."""

import asyncio
import contextlib
import json
import os
import select
import signal
import subprocess
from pathlib import Path

import pytest

from sandbank_supervisor.sandboxes import (
    ExitStatus,
    Mount,
    ProviderError,
    SandboxNotFound,
    UnsupportedOption,
    WrongState,
    local,
)

only_local = pytest.mark.parametrize("provider", ["local"], indirect=True)


def keepers():
    """The keepers, and their wrappers, that this process has started and not yet reaped."""
    command = ["ps", "ax", "-o", "ppid=", "-o", "pid=", "-o", "comm="]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    return {row[1] for row in rows if row[0] == str(os.getpid()) and row[2] != "ps"}


async def cancel_after(job, turns):
    """The job's result if it ends within so many turns of the loop; otherwise it is cancelled."""
    task = asyncio.create_task(job)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


async def test_destroy_ends_daemons_and_keeps_files(provider, sandbox, sleepers, workdir):
    await sandbox.exec(f"touch kept; {sleepers.daemons}")
    process = await sandbox.start(sleepers.command.split())
    await sleepers.reach(4)
    await asyncio.gather(sandbox.destroy(), sandbox.destroy())
    assert sleepers.count() == 0
    assert await process.wait() == ExitStatus(signal=signal.SIGKILL)
    assert (workdir / "kept").exists()
    assert await sandbox.state() == "terminated"
    with pytest.raises(WrongState, match=f"{provider.name} sandbox {sandbox.id}"):
        await sandbox.exec("true")
    with pytest.raises(SandboxNotFound):
        await provider.get(sandbox.id)
    await provider.destroy(sandbox.id)
    await provider.destroy("../never-was")


@only_local
async def test_daemons_are_found_without_a_subreaper(provider, sleepers, monkeypatch):
    monkeypatch.setattr(local, "TRACKING", "marker")
    sandbox = await provider.create()
    await sandbox.exec(sleepers.daemons)
    await sleepers.reach(3)
    await sandbox.destroy()
    assert sleepers.count() == 0


@only_local
@pytest.mark.parametrize("victim", ["keeper", "warden"])
async def test_nothing_outlives_a_killed_keeper(sandbox, sleepers, victim):
    unmarked = f"env -i setsid {sleepers.command} &"
    found = await sandbox.exec(f"{sleepers.daemons}; {unmarked} echo $PPID; ps -o ppid= -p $PPID")
    pid = int(found.stdout.split()[victim == "warden"])
    assert Path(f"/proc/{pid}/comm").read_text() == f"sandbank-{victim}\n"
    process = await sandbox.start(sleepers.command.split())
    await sleepers.reach(5)
    os.kill(pid, signal.SIGKILL)
    assert await process.wait() == ExitStatus(signal=signal.SIGKILL)
    await sandbox.destroy()
    assert sleepers.count() == 0


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
async def test_nothing_outlives_its_maker(provider, elsewhere, sleepers, death):
    maker = await elsewhere(f"""
        sandbox = await provider.create()
        await sandbox.exec({sleepers.daemons!r})
        await sandbox.start({sleepers.command.split()!r})
        while True:  # Python sees a signal that comes just before it blocks only when it wakes.
            await asyncio.sleep(0.05)
    """)
    await sleepers.reach(4)
    [sandbox] = await provider.list(state="running")
    maker.send_signal(death)
    await sleepers.reach(0)
    async with asyncio.timeout(30):
        while await sandbox.state() != "terminated":
            await asyncio.sleep(0.01)


async def test_a_sandbox_outlives_the_thread_that_made_it(provider):
    def make():
        return asyncio.run(provider.create())

    sandbox = await asyncio.to_thread(lambda: asyncio.run(asyncio.to_thread(make)))
    assert (await sandbox.exec("sleep 0.1; echo here")).stdout == "here\n"


async def test_another_process_can_use_and_destroy_it(provider, elsewhere, sleepers):
    sandbox = await provider.create(env={"KEPT": "yes"})
    await sandbox.exec(sleepers.daemons)
    await sleepers.reach(3)
    other = await elsewhere(f"""
        [listed] = await provider.list()
        sandbox = await provider.get({sandbox.id!r})
        print(listed.id, (await sandbox.exec("echo $KEPT")).stdout, end="")
        await provider.destroy(sandbox.id)
    """)
    assert await other.stdout.read() == f"{sandbox.id} yes\n".encode()
    assert await other.wait() == 0
    assert sleepers.count() == 0
    assert await sandbox.state() == "terminated"


async def test_list_filters_and_a_lifetime_ends(provider):
    first, second = await provider.create(), await provider.create()
    brief = await provider.create(auto_destroy_minutes=0.001)
    async with asyncio.timeout(30):
        while not (ended := await provider.list(state="terminated")):
            await asyncio.sleep(0.02)
    assert [sandbox.id for sandbox in ended] == [brief.id]
    assert [sandbox.id for sandbox in await provider.list(limit=2)] == [first.id, second.id]


async def test_a_process_is_told_that_its_sandboxs_time_was_up(provider):
    for minutes in (0.003, 0.05, 0.5):  # A busy machine may start it too late.
        sandbox = await provider.create(auto_destroy_minutes=minutes)
        with contextlib.suppress(WrongState):
            process = await sandbox.start(["sleep", "100"])
            break
    assert "reached its `auto_destroy_minutes`" in str(await process.wait())


async def test_cancelled_or_late_creation_leaves_nothing(provider, home, sleepers):
    before = keepers()
    for turns in (1, 2, 5, 50, 500, 1000, 2000):
        if sandbox := await cancel_after(provider.create(workdir=home.parent), turns):
            await sandbox.destroy()
    with pytest.raises(ProviderError, match=r"not ready after 0\.0001 s"):
        await provider.create(timeout=0.0001)
    assert keepers() <= before
    left = (home / "sandboxes" / provider.name).iterdir()
    assert [path for path in left if not path.name.startswith("bin-")] == []


async def test_a_timeout_holds_if_the_supervisor_was_paused_past_it(provider, monkeypatch):
    loop = asyncio.get_running_loop()
    send = loop.sock_sendall

    async def send_and_pause_until_answered(connection, data):
        await send(connection, data)
        select.select([connection], [], [], 60)

    monkeypatch.setattr(loop, "sock_sendall", send_and_pause_until_answered)
    with pytest.raises(ProviderError, match="not ready after"):
        await provider.create(timeout=0.0001)


async def test_cancelled_commands_leave_nothing(sandbox, sleepers):
    for turns in (1, 2, 3, 5, 20, 100, 1000):
        assert await cancel_after(sandbox.exec(sleepers.command), turns) is None
    await sandbox.exec("true")
    await sleepers.reach(0)


@pytest.mark.parametrize(
    "options",
    [
        {"image": "debian"},
        {"resources": {"gpu": 1}},
        {"region": "eu"},
        {"volumes": {"data": "/data"}},
        {"user": "no-such-user"},
        {"timeout": 0},
        {"workdir": "/no/such/folder"},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_an_option_is_never_ignored(provider, options):
    with pytest.raises(UnsupportedOption, match=f"{provider.name}: .*`{next(iter(options))}`"):
        await provider.create(**options)


@only_local
async def test_local_promises_no_isolation(provider, tmp_path):
    assert "isolates nothing" in provider.isolation
    await provider.create(mounts=[Mount(tmp_path, must_protect=False)])
    moved = Mount(tmp_path, "/data", must_protect=False)
    for options in ({"network": False}, {"mounts": [Mount(tmp_path)]}, {"mounts": [moved]}):
        with pytest.raises(UnsupportedOption, match="use bubblewrap"):
            await provider.create(**options)


async def test_secrets_reach_no_argument_list_and_no_file(provider, home, sleepers):
    secret = os.urandom(16).hex()
    sandbox = await provider.create(env={"KEY": secret})
    await sandbox.start(sleepers.command.split(), env={"TOKEN": secret})
    assert secret.encode() not in subprocess.check_output(["ps", "axww"])
    assert not [path for path in home.rglob("*") if path.is_file() and secret in path.read_text()]


async def test_a_newer_record_is_refused(provider, sandbox, home):
    [record] = home.rglob(f"{sandbox.id}.json")
    record.write_text(json.dumps({"format": 2}))
    with pytest.raises(ProviderError, match="Upgrade Sandbank"):
        await provider.get(sandbox.id)
    await sandbox.destroy()


async def test_a_home_too_long_for_a_socket_address_works(provider, home):
    sandbox = await type(provider)(home / ("long " * 40)).create()
    assert (await sandbox.exec("python3 -c 'print(1)'")).stdout == "1\n"
    await sandbox.destroy()

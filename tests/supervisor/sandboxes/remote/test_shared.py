"""What all remote providers share, through E2B's real SDK on a stand-in."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys

import pytest

from sandbank_supervisor.sandboxes import (
    ExitStatus,
    ProviderError,
    SandboxError,
    UnsupportedOption,
    WrongState,
    provider_named,
)
from sandbank_supervisor.sandboxes.gateway import Key
from sandbank_supervisor.sandboxes.remote import Channel, base, job
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.waiting import eventually


@pytest.fixture(scope="module")
def cloud():
    with E2B() as cloud, loopback_only(cloud.env):
        yield cloud


@pytest.fixture
async def e2b(cloud, tmp_path):
    provider = provider_named("e2b", home=tmp_path)
    yield provider
    await provider.close()
    cloud.hitches = 0
    for machine_id in list(cloud.machines):
        cloud.remove(machine_id)


@pytest.fixture
async def sandbox(e2b):
    yield (sandbox := await e2b.create())
    await sandbox.destroy()


@pytest.mark.parametrize(
    "options", [{"resources": {"pids": 9}}, {"resources": {"cpu": 0.5}}, {"env": {"a; b": "c"}}]
)
async def test_what_cannot_be_honoured_is_refused(e2b, cloud, options):
    with pytest.raises(UnsupportedOption):
        await e2b.create(**options)
    assert not cloud.machines


async def test_a_sandbox_that_cannot_be_set_up_is_removed(e2b, cloud):
    cloud.hitches = 1
    with pytest.raises(ProviderError, match="a hitch"):
        await e2b.create()
    assert not cloud.machines


async def test_a_creation_that_the_service_finishes_late_is_undone(e2b, cloud, monkeypatch):
    looked, make, records = asyncio.Event(), e2b._make, e2b._records

    async def late(name, options):
        await looked.wait()
        await make(name, options)
        await asyncio.Event().wait()  # Its answer never comes.

    async def look():
        found = await records()
        looked.set()
        return found

    e2b._make, e2b._records = late, look
    monkeypatch.setattr(base, "CLEANUP_PAUSE", 0.05)
    with pytest.raises(ProviderError, match="no sandbox was ready"):
        await e2b.create(timeout=0.01)
    assert looked.is_set() and not cloud.machines


async def test_a_sandbox_is_destroyed_when_its_time_is_up(e2b, cloud):
    with pytest.raises(SandboxError, match="reached its `auto_destroy_minutes`"):
        await (await e2b.create(auto_destroy_minutes=0.01)).exec("sleep 100")
    await eventually(lambda: not cloud.machines)


async def test_closing_the_provider_lets_its_sandboxes_expire(e2b, cloud):
    e2b.lifetime = 1
    with contextlib.suppress(SandboxError):
        await e2b.create()
    await e2b.close()
    await eventually(lambda: not cloud.machines)


async def test_only_ours_are_listed_and_only_a_dead_makers_are_leftovers(e2b, cloud, tmp_path):
    script = (
        "import sys, pathlib; from sandbank_supervisor.sandboxes.remote import ownership\n"
        "print(*(ownership.new_name(pathlib.Path(home)) for home in sys.argv[1:]))"
    )
    names = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path, tmp_path / "elsewhere"], text=True
    )
    cloud.create({"team": "another"}, 600, templateID="base")
    live = await e2b.create()
    orphan, foreign = (
        cloud.create({"sandbank": "1", "sandbank-name": name}, 600, templateID="base")
        for name in names.split()
    )
    assert [sandbox.id for sandbox in await e2b.list()] == [live.id, orphan.id, foreign.id]
    assert [sandbox.id for sandbox in await e2b.leftovers()] == [orphan.id]


async def test_a_command_outlives_a_hitch_and_runs_once(sandbox, cloud, caplog):
    cloud.hitches = 1
    assert (await sandbox.exec("echo ran >> log; cat log")).stdout == "ran\n"
    assert "Asking again" in caplog.text


async def test_a_file_may_be_larger_than_one_upload(sandbox, monkeypatch):
    monkeypatch.setattr(Channel, "upload_size", 1000)
    await sandbox.write_file("large", data := os.urandom(11_500))
    assert await sandbox.read_file("large") == data


async def test_a_command_that_dies_with_the_shell_that_watches_it_is_not_waited_for(sandbox):
    result = await sandbox.exec("echo last words; kill -9 $PPID $$")
    assert (result.stdout, result.exit_code) == ("last words\n", 137)


async def test_cancelling_a_call_leaves_no_failed_task(sandbox, caplog):
    channel = await sandbox.provider.channel(sandbox.id)
    for turns in (3, 6, 12):
        calling = asyncio.create_task(channel.run("true"))
        for _ in range(turns):
            await asyncio.sleep(0)
        calling.cancel()
        await asyncio.wait([calling])
    del calling
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_unread_output_waits_in_the_sandbox_and_holds_up_no_kill(sandbox, monkeypatch):
    monkeypatch.setattr(job, "UNREAD", 1000)
    monkeypatch.setattr(await sandbox.provider.channel(sandbox.id), "output_size", 2000)
    talker = await sandbox.start(["sh", "-c", "head -c 100000 /dev/zero; sleep 100"])
    await talker.stdout.readexactly(5000)
    await talker.kill()
    assert await talker.wait() == ExitStatus(signal=signal.SIGKILL)
    assert len(await talker.stdout.read()) < 10_000


async def test_a_process_ends_with_its_sandbox(sandbox, caplog):
    deaf = await sandbox.start(["sleep", "100"], stdin=True)
    writing = asyncio.create_task(deaf.write(bytes(2_000_000)))
    await sandbox.destroy()
    assert await deaf.wait() == ExitStatus(signal=signal.SIGKILL)
    with pytest.raises(BrokenPipeError):
        await writing
    with pytest.raises(WrongState, match=sandbox.id):
        await sandbox.start(["true"])
    assert "Asking again" not in caplog.text


async def test_a_key_is_added_outside_the_sandbox(sandbox, cloud):
    async def echo(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(200_000)
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n%d " % (b"made-up-key" in head) + body)
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        service = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        key = Key("made-up-key", ["POST /v1"])
        await sandbox.write_file("ask.py", ASK)
        asked = await sandbox.exec(
            f"python3 ask.py {await sandbox.reach(service, key)} {key.substitute}"
        )
    assert (asked.stdout, asked.stderr) == ("True True 403\n", "")
    machine = cloud.machines[sandbox.id]
    files = [path.read_bytes() for path in machine.home.rglob("*") if path.is_file()]
    assert "made-up-key" not in repr([machine.commands, files])


async def test_too_many_connections_do_not_end_the_gateway(sandbox):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 204 No Content\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        key = Key("made-up-key")
        url = await sandbox.reach(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", key)
        await sandbox.write_file("crowd.py", CROWD)
        asked = await sandbox.exec(f"python3 crowd.py {url.rpartition(':')[2]} {key.substitute}")
    assert (asked.stdout, asked.stderr) == ("204\n", "")


CROWD = """
import socket, sys

crowd = [socket.create_connection(("127.0.0.1", int(sys.argv[1]))) for _ in range(257)]
for connection in crowd:
    connection.send(b"GET / HTTP/1.1\\r\\n")
try:
    crowd[-1].recv(1)
except ConnectionResetError:
    pass
crowd[0].send(b"Host: a\\r\\nx-api-key: %s\\r\\n\\r\\n" % sys.argv[2].encode())
print(crowd[0].recv(100).split()[1].decode())
"""
ASK = """
import concurrent.futures, http.client, os, sys

def post(path):
    connection, body = http.client.HTTPConnection(sys.argv[1][7:]), os.urandom(200_000)
    connection.request("POST", path, body, {"x-api-key": sys.argv[2]})
    answer = connection.getresponse()
    return answer.read() == b"1 " + body if answer.status == 200 else answer.status

print(*concurrent.futures.ThreadPoolExecutor().map(post, ["/v1", "/v1", "/other"]))
"""


async def test_a_wrong_key_is_named_and_not_shown(e2b, monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", wrong := "e2b_" + "f" * 40)
    with pytest.raises(ProviderError, match="refused the key in E2B_API_KEY") as raised:
        await e2b.list()
    assert wrong not in str(raised.value)

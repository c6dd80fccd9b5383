"""The `docker` provider, on a real Podman engine."""

import asyncio
import json
import os
import re
import signal
import subprocess
import urllib.request

import pytest

from sandbank_supervisor import ServiceSpec, Session
from sandbank_supervisor.sandboxes import (
    Mount,
    Options,
    ProviderError,
    UnsupportedOption,
    WrongState,
    provider_named,
)
from sandbank_supervisor.sandboxes.gateway import Key
from support.command import Sandbank
from support.podman import IMAGE, PROGRAMS, OddEngine, Podman, SlowToCreate
from support.prepared import check_a_team_shares_what_was_prepared
from support.programs import require
from support.providers import OurSuite
from support.registry import check_only_the_index_is_reached
from support.waiting import eventually

NO_PYTHON = "localhost/no-python:latest"


@pytest.fixture(scope="module", autouse=True)
def podman():
    with Podman() as podman, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", podman.host)
        podman.add_image(IMAGE, [*PROGRAMS, "git"])
        podman.add_image(NO_PYTHON, ["sh"], python=False)
        yield podman


@pytest.fixture
def provider(home):
    """Each test has a home of its own, and so sees no container that another has left."""
    return provider_named("docker", home=home)


@pytest.fixture
async def create(provider):
    made = []

    async def create(image=IMAGE, **options):
        made.append(await provider.create(image=image, **options))
        return made[-1]

    yield create
    await asyncio.gather(*(sandbox.destroy() for sandbox in made))


@pytest.fixture
async def server():
    """The URL of a server on the host's loopback, which answers with the request's head."""

    async def echo(reader, writer):
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + await reader.readuntil(b"\r\n\r\n"))
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def post(sandbox, url, key="none"):
    request = f"u.Request('{url}/v1', b'', {{'x-api-key': '{key}'}})"
    code = f"import urllib.request as u; print(u.urlopen({request}).read().decode())"
    return await sandbox.exec(f'python3 -c "{code}"')


class TestSuite(OurSuite):
    name, options = "docker", {"image": IMAGE}

    @pytest.fixture
    def doomed(self):
        """The engine makes this container, and then cannot start it."""
        return {"image": NO_PYTHON}

    @pytest.fixture
    def census(self, podman, provider):
        async def census():
            files = provider._home.glob("*/docker/*.*")
            return podman.containers(provider._home) | {path.name for path in files}

        return census


async def test_a_creation_that_the_engine_finishes_late_is_undone(provider, podman, home):
    async with SlowToCreate(podman) as slow:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DOCKER_HOST", slow.host)
            creating = asyncio.create_task(provider.create(image=IMAGE))
            await slow.asked.wait()
            while creating.cancel():  # As when a timeout is followed by Ctrl-C.
                await asyncio.wait([creating], timeout=0.2)
        slow.go_on.set()
        await slow.answered.wait()
        await eventually(lambda: os.listdir(home / "sandboxes" / "docker") == ["empty"])
    assert podman.containers(home) == set()


async def test_it_sees_only_what_it_is_given(create, podman, home, workdir, server):
    key = Key("made-up-key", ["POST /v1"])
    secret = os.urandom(16).hex()
    (home.parent / "notes").write_text("shown\n")
    mounts = [Mount(home.parent, "/shown, here"), Mount(home.parent / "notes", "/a:b")]
    sandbox = await create(workdir=workdir, env={"KEY": secret}, mounts=mounts)

    (workdir / "in").write_text("live\n")
    seen = await sandbox.exec(
        "cat in /shown*/notes; ls -A /shown*/home; echo $KEY $FROM_IMAGE >out"
    )
    assert (seen.stdout, seen.stderr) == ("live\nshown\n", "")
    assert (workdir / "out").read_text() == f"{secret} yes\n"
    assert (workdir / "out").stat().st_uid == os.getuid()
    for target in ("/shown*/notes", "/a:b", "/run/sandbank/lib/sandbank_agent/cli.py"):
        assert "Read-only" in (await sandbox.exec(f"touch {target}")).stderr
    assert "CapEff:\t0000000000000000" in (await sandbox.exec("cat /proc/self/status")).stdout

    assert "refused" in (await post(sandbox, server)).stderr
    assert (
        "X-Api-Key: [secret]"
        in (await post(sandbox, await sandbox.reach(server, key), key.substitute)).stdout
    )

    details = podman.get(f"/containers/sandbank-{sandbox.id}/json")
    assert details["Config"]["Labels"]["sandbank.id"] == sandbox.id
    assert secret not in json.dumps(details)


async def test_docker_from_snap_with_remapped_ids_works(provider, podman, monkeypatch):
    async with OddEngine(podman) as odd:
        monkeypatch.setenv("DOCKER_HOST", odd.host)
        sandbox = await provider.create(image=IMAGE)
        user = "import getpass, os, pwd; print(getpass.getuser(), pwd.getpwuid(os.getuid()).pw_dir)"
        seen = await sandbox.exec(f"grep NoNewPrivs /proc/self/status; python3 -c '{user}'")
        await sandbox.destroy()
    assert seen.stdout.split() == ["NoNewPrivs:", "1", "sandbank", "/tmp/home"]


async def test_doctor_starts_a_container(podman, tmp_path):
    sandbank = Sandbank(tmp_path)

    async def doctor(host, *flags):
        env = {"DOCKER_HOST": host, "PATH": str(tmp_path)}
        done = await asyncio.to_thread(sandbank, "doctor", "--json", *flags, env=env)
        return next(row for row in json.loads(done.stdout)["providers"] if row["name"] == "docker")

    assert "no container was tried" in (await doctor(podman.host))["remark"]
    async with OddEngine(podman) as odd:
        assert (await doctor(odd.host, "--image", IMAGE))["usable"]
        odd.starts_nothing = True
        assert "operation not permitted" in (await doctor(odd.host, "--image", IMAGE))["reason"]
    assert podman.containers(sandbank.home) == set()


async def test_a_service_in_a_container_serves_an_agent_on_bubblewrap(podman, home):
    line = "echo $FROM_IMAGE > page; python3 -m http.server -b 127.0.0.1 8000"
    web = ServiceSpec(line, 8000, providers=["docker"], image=IMAGE)
    async with Session(["bubblewrap"], services={"web": web}, home=home) as session:
        agent = await session.spawn("a", "curl -sS 127.0.0.1:8000/page", services=["web"])
        assert (await agent.wait()).summary == "yes"
    assert podman.containers(home) == set()


async def test_only_the_listed_index_is_reached(create, monkeypatch, tmp_path):
    await check_only_the_index_is_reached(create, monkeypatch, tmp_path / "index")


async def test_the_network_can_be_turned_on(create, server):
    assert (await post(await create(network=True), server)).stdout.startswith("POST /v1")


async def test_limits_hold_and_only_the_memory_limit_is_blamed_on_memory(create, podman):
    sandbox = await create(resources={"memory_mb": 48, "pids": 16, "cpu": 0.9})

    async def ending(line):
        return str(await (await sandbox.start(["sh", "-c", line])).wait())

    assert "exceeded its memory limit of 48 MB" in await ending("tail /dev/zero")
    assert await ending("kill -9 $$") == "signal SIGKILL"
    quota = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us"
    assert (await sandbox.exec(quota)).stdout.split()[0] == "90000"
    forks = await sandbox.exec(f"for n in {'x ' * 20}; do sleep 100 & done")
    assert "fork" in forks.stderr


async def test_being_destroyed_is_not_blamed_on_memory(create):
    sandbox = await create(resources={"memory_mb": 48})
    process = await sandbox.start(["sleep", "100"])
    status, _ = await asyncio.gather(process.wait(), sandbox.destroy())
    assert str(status) == "signal SIGKILL"


async def test_the_memory_limit_is_named_when_the_whole_container_dies_of_it(create):
    sandbox = await create(resources={"memory_mb": 32})
    # Memory that no process owns makes the keeper the biggest, and so the kernel's choice.
    process = await sandbox.start(["sh", "-c", "read go; exec yes > /dev/shm/filled"], stdin=True)
    await process.write(b"\n")  # Not before the keeper has answered that the process has started.
    assert "memory limit of 32 MB" in str(await process.wait())


async def test_sleep_a_port_a_snapshot_and_a_volume(provider, create):
    await provider.create_volume("cache")
    first = await create(volumes={"cache": "/cache"})
    await first.exec("echo served > page; echo kept > /tmp/state; echo shared > /cache/file")
    web = await first.start(["python3", "-um", "http.server", "-b", "127.0.0.1", "8000"])
    assert b"Serving" in await web.stdout.readline()
    url = await first.expose_port(8000)

    await first.sleep()
    with pytest.raises(WrongState, match="wake it first"):
        await (await provider.get(first.id)).exec("true")
    await first.wake()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/page") as page:
        assert page.read() == b"served\n"

    second = await create(await first.snapshot(), volumes={"cache": "/cache"})
    assert (await second.exec("cat /tmp/state /cache/file")).stdout == "kept\nshared\n"
    with pytest.raises(ProviderError, match="cannot delete the volume cache"):
        await provider.delete_volume("cache")
    await second.sleep()
    await asyncio.gather(first.destroy(), second.destroy(), second.destroy())
    assert await provider.list_volumes() == ["cache"]
    await provider.delete_volume("cache")
    assert await provider.list_volumes() == []


async def test_containers_go_when_their_maker_is_killed(
    podman, provider, home, elsewhere, sleepers
):
    maker = await elsewhere(f"""
        pair = await asyncio.gather(*(provider.create(image={IMAGE!r}) for _ in range(2)))
        for sandbox in pair:
            await sandbox.exec("{sleepers.command} &")
        print("ready")
        await asyncio.sleep(100)
    """)
    assert await maker.stdout.readline() == b"ready\n"
    await sleepers.reach(2)
    asleep, _ = await provider.list()
    await asleep.sleep()
    assert len(podman.containers(home)) == 2
    assert await provider.leftovers() == []
    maker.send_signal(signal.SIGKILL)
    await eventually(lambda: not podman.containers(home))
    assert sleepers.count() == 0
    assert list(home.glob("*/docker/*.*")) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": NO_PYTHON}, "has no python3 .* 3.10 or later"),
        ({"image": "localhost/absent:1"}, "no image .*`docker pull localhost/absent:1`"),
        ({"image": IMAGE, "volumes": {"absent": "/data"}}, "`docker volume create absent`"),
    ],
    ids=["python", "image", "volume"],
)
async def test_what_is_missing_is_named(provider, podman, home, options, message):
    with pytest.raises(ProviderError, match=message):
        await provider.create(**options)
    assert podman.containers(home) == set()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resources": {"memory": 512}}, "only: cpu, memory_mb, pids"),
        ({"resources": {"memory_mb": 0}}, "at least 32"),
        ({"resources": {"cpu": float("nan")}}, "at least 0.01"),
        ({"image": "a b?"}, "not a valid `image` name"),
        ({"volumes": {"a/b": "/data"}}, "a volume's name"),
        ({"volumes": {"data": "/sandbox"}}, "needs /sandbox for itself"),
    ],
)
async def test_a_bad_option_is_refused(provider, options, message):
    with pytest.raises(UnsupportedOption, match=message):
        await provider.create(**options)


async def test_without_an_engine_it_says_how_to_get_one(provider, podman, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"{podman.host}.absent")
    assert "no engine answers at" in await provider.why_unusable()
    with pytest.raises(ProviderError, match=r"No such file.*Start Docker"):
        await provider.create(image=IMAGE)


MEMBER = """
import os, pathlib
from sandbank_agent import Client

provider, heard = os.environ["SANDBANK_SANDBOX_NAME"], []
with Client() as me:
    for other in {"local", "bubblewrap", "docker"} - {provider}:
        me.send(other, "hello", provider)
    while len(heard) < 2:
        heard += [each.payload for each in me.recv(wait=30) if each.type == "hello"]
place = [os.getcwd() == "/sandbox", "FROM_IMAGE" in os.environ]
seed = pathlib.Path("seed").read_text()
pathlib.Path(f"{provider}.txt").write_text(f"{seed} {sorted(heard)} {place}")
"""


def test_one_team_across_three_providers_shares_messages_and_a_workspace(podman, tmp_path):
    require("bwrap")
    sandbank = Sandbank(tmp_path)
    (sandbank.folder / "seed").write_text("seed")
    (sandbank.folder / "member.py").write_text(MEMBER)
    (sandbank.folder / "team.toml").write_text(f"""
        [workspace]
        name = "shared"

        [agents.local]
        providers = ["local"]
        command = "python3 member.py"

        [agents.bubblewrap]
        providers = ["bubblewrap"]
        command = "python3 member.py"

        [agents.docker]
        providers = ["docker"]
        image = "{IMAGE}"
        command = "python3 member.py && sandbank-agent complete success contained"

        [agents.greedy]
        providers = ["docker"]
        image = "{IMAGE}"
        resources = {{ memory_mb = 48 }}
        command = "tail /dev/zero"
    """)
    run = sandbank("run", env={"DOCKER_HOST": podman.host})
    assert run.returncode == 1, run.stderr
    for name in ("local", "bubblewrap", "docker"):
        assert f"{name}: success (sent 2" in run.stdout, run.stdout + run.stderr
    assert re.search(r"greedy: failure.*\n.*it exceeded its memory limit of 48 MB", run.stdout)
    assert podman.containers(sandbank.home) == set()

    assert sandbank("workspace", "export", "shared", tmp_path / "out").returncode == 0
    assert {path.stem: path.read_text() for path in (tmp_path / "out").glob("*.txt")} == {
        "local": "seed ['bubblewrap', 'docker'] [False, False]",
        "bubblewrap": "seed ['docker', 'local'] [True, False]",
        "docker": "seed ['bubblewrap', 'local'] [True, True]",
    }


def test_git_works_on_a_history_that_the_container_cannot_change(podman, tmp_path):
    sandbank = Sandbank(tmp_path)
    command = (
        "git log --format=%s; ! touch /run/sandbank-history/x 2>/dev/null"
        " && touch new && git add new && git commit -qm second"
    )
    (sandbank.folder / "team.toml").write_text(
        f"providers = ['docker']\nagents.a = {{ command = '{command}', image = '{IMAGE}' }}"
    )
    first = (
        "git init -q; git add .; git -c user.name=A -c user.email=a@example.com commit -qm first"
    )
    subprocess.run(first, shell=True, cwd=sandbank.folder, check=True)
    run = sandbank("run", "--json", env={"DOCKER_HOST": podman.host})
    assert (run.returncode, json.loads(run.stdout)["agents"][0]["summary"]) == (0, "first")
    sandbank.here("branch", "--name", "work")
    log = subprocess.check_output(["git", "log", "--format=%s", "work"], cwd=sandbank.folder)
    assert log == b"second\nfirst\n"


async def test_what_was_prepared_is_kept_for_one_image(podman, provider, tmp_path):
    await check_a_team_shares_what_was_prepared("docker", tmp_path, image=IMAGE)
    podman("tag", IMAGE, alias := "localhost/alias:latest")
    same = await provider.fingerprint(Options(image=alias))
    assert same == await provider.fingerprint(Options(image=IMAGE))
    podman("tag", NO_PYTHON, alias)
    assert same != await provider.fingerprint(Options(image=alias))

"""Each remote provider, through its real SDK, on a stand-in for its service."""

import asyncio
import json
import os
import subprocess
import sys
import time

import pytest

from sandbank_supervisor.sandboxes import (
    ProviderError,
    RateLimited,
    SandboxError,
    UnsupportedOption,
    WrongState,
    provider_named,
    reaper,
)
from sandbank_supervisor.sandboxes.remote import base, ownership
from sandbank_supervisor.sandboxes.suite.checks import until
from support.clouds.boxlite import BoxLite
from support.clouds.cloudflare import Cloudflare
from support.clouds.daytona import Daytona
from support.clouds.e2b import E2B
from support.clouds.fly import Fly
from support.clouds.guard import loopback_only
from support.clouds.sandbank_cloud import SandbankCloud
from support.clouds.sbx import Sbx
from support.clouds.vercel import Vercel
from support.providers import OurSuite
from support.waiting import cancel_at_each_step, eventually

# ruff: noqa: RUF012
pytestmark = pytest.mark.asyncio(loop_scope="class")
SIZE = {"cpu": 2, "memory_mb": 1024}
HOSTS = ["example.com", "*.example.org"]


@pytest.fixture(scope="class", autouse=True)
def cloud(request):
    with request.cls.stand_in() as cloud, loopback_only(cloud.env):
        yield cloud
    # Creations that the stand-in refused are still on a reaper's list, and it would wait for them.
    for waiting in list(reaper._reapers.values()):
        for sandbox_id in list(waiting.ids):
            reaper.forget(sandbox_id)


async def with_machine(provider, cloud, **options):
    """A new sandbox, and what the stand-in has for it."""
    before = set(cloud.machines)
    sandbox = await provider.create(**options)
    (made,) = set(cloud.machines) - before
    return sandbox, cloud.machines[made]


class OnStandIn(OurSuite):
    large = 1_200_000

    @pytest.fixture
    def doomed(self, cloud):
        cloud.fail_next_create = True
        return {}

    @pytest.fixture
    def census(self, cloud):
        async def held():
            return set(cloud.machines)

        return held

    async def leave_behind(self, provider):
        """The shared sandbox and the first of these fill a page of the service's list."""
        reused = os.getppid()  # The dead maker's process id has gone to a program that runs.
        maker = f"{ownership.new_name(provider._home).rsplit('-', 2)[0]}-{reused:x}"
        orphans = iter([f"{maker}-00", f"{maker}-01"])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(base, "new_name", lambda home: next(orphans))
            return [(await provider.create()).id for _ in range(2)]


class OnService(OnStandIn):
    """Given `asked`, the service gets `sent`."""

    asked, sent = {}, {}
    retry_after = 7
    sent_for_hosts = None
    """What the service gets for `network=HOSTS`, if it has an allow-list."""

    async def test_a_list_of_hosts_goes_to_the_service_or_is_refused(self, provider, cloud):
        if not self.sent_for_hosts:
            with pytest.raises(UnsupportedOption, match="cannot limit `network` to a list"):
                await provider.create(network=HOSTS)
            return
        with pytest.raises(UnsupportedOption, match="only names without a port"):
            await provider.create(network=["127.0.0.1:5432"])
        sandbox, machine = await with_machine(provider, cloud, network=HOSTS)
        assert {key: machine.facts.get(key) for key in self.sent_for_hosts} == self.sent_for_hosts
        assert await sandbox.reach("https://relay.example.org") == "https://relay.example.org"
        assert await sandbox.refusal_for("relay.example.org", 443) is None
        assert "is not allowed" in await sandbox.refusal_for("relay.invalid", 443)
        if "exec.stream" in provider.capabilities:
            assert (await sandbox.reach("https://relay.invalid")).startswith("http://127.0.0.1:")
        else:
            with pytest.raises(UnsupportedOption, match="add that name to `network`"):
                await sandbox.reach("https://relay.invalid")
        await sandbox.destroy()

    async def test_options_reach_the_service_and_secrets_no_argument(self, provider, cloud):
        env = {"FIRST": "s3cret-one"}
        sandbox, machine = await with_machine(provider, cloud, env=env, **self.asked)
        assert {key: machine.facts[key] for key in self.sent} == self.sent
        result = await sandbox.exec('echo "$FIRST $SECOND"', env={"SECOND": "s3cret-two"})
        assert result.stdout == "s3cret-one s3cret-two\n"
        assert "s3cret" not in repr(machine.commands)
        await sandbox.destroy()

    async def test_refusals_are_raised_and_lose_no_sandbox(self, provider, cloud, monkeypatch):
        sandbox = await provider.create()
        monkeypatch.setattr(cloud, "refuse_with", 429)
        monkeypatch.setattr(base, "FIRST_PAUSE", base.CREATE_TIMEOUT)
        with pytest.raises(RateLimited, match=f"^{self.name}: ") as caught:
            await provider.create()
        assert caught.value.retry_after == self.retry_after
        cloud.refuse_with = 401
        with pytest.raises(ProviderError, match=r"[A-Z_]+(TOKEN|KEY)"):
            await sandbox.destroy()
        cloud.refuse_with = None
        assert await sandbox.state() == "running"
        await sandbox.destroy()

    async def test_a_busy_service_is_asked_again(self, provider, cloud, monkeypatch, caplog):
        monkeypatch.setattr(base, "FIRST_PAUSE", 0.02)
        monkeypatch.setattr(cloud, "retry_after", "0")

        async def after_a_refusal(call):
            caplog.clear()
            monkeypatch.setattr(cloud, "refuse_with", 429)
            calling = asyncio.create_task(call)
            await eventually(lambda: "Trying again" in caplog.text or calling.done())
            cloud.refuse_with = None
            return await calling

        sandbox, machine = await after_a_refusal(with_machine(provider, cloud))
        await after_a_refusal(sandbox.destroy())
        assert machine.id not in cloud.machines


KILLED = """
import asyncio, os, signal, sys
from sandbank_supervisor.sandboxes import provider_named, reaper
from sandbank_supervisor.sandboxes.remote import base

async def main():
    base.ORPHAN_LIFETIME = 0
    provider = provider_named(sys.argv[1])
    for _ in range(2):
        print((await provider.create()).id, flush=True)
    [waiting] = reaper._reapers.values()
    for _ in range(2):
        os.kill((shell := waiting._shell).pid, signal.SIGKILL)
        async with asyncio.timeout(30):
            while waiting._shell is shell:
                await asyncio.sleep(0.01)
    with reaper._lock:  # The new shell has the ids once this lock is free.
        os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(main())
"""


class SleepsWhenIdle:
    async def test_a_killed_supervisors_sandboxes_are_destroyed_even_after_a_reaper_was_killed(
        self, provider, sandbox, cloud
    ):
        before = set(cloud.machines)
        env = {**os.environ, "SANDBANK_HOME": str(provider._home)}
        command = [sys.executable, "-c", KILLED, self.name]
        killed = await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True)
        assert (killed.returncode, killed.stdout.count(b"sandbank-")) == (-9, 2), killed.stderr
        await eventually(lambda: set(cloud.machines) == before, timeout=60)
        assert await sandbox.state() == "running"

    async def test_a_background_server_lives_while_the_supervisor_does(self, cloud, tmp_path):
        provider = provider_named(self.name, home=tmp_path)
        sandbox = await provider.create()
        await sandbox.exec("sleep 600 & echo $! > pid")
        is_alive = "grep '^State:.[^ZX]' /proc/$(cat pid)/status"
        await eventually(lambda: self.is_held(cloud, sandbox))
        cloud.stay_idle(60)
        assert (await sandbox.exec(is_alive)).exit_code == 0
        await provider.close()
        cloud.stay_idle(600)
        await until(sandbox, f"! {is_alive}")
        await sandbox.destroy()
        await provider.close()


class Expiring(OnService):
    least_lifetime = 1

    async def test_the_lifetime_is_renewed_but_never_far_ahead(self, cloud, tmp_path, monkeypatch):
        provider = provider_named(self.name, home=tmp_path)
        provider.lifetime = 1
        with monkeypatch.context() as patch:
            patch.setattr(cloud, "lifetime", 1, raising=False)
            patch.setattr(cloud, "remove", lambda _: None)  # A busy machine may renew too late.
            asked = time.time()
            sandbox, machine = await with_machine(provider, cloud)
            first = machine.expires
            await eventually(lambda: machine.expires > first + 0.5)
            assert machine.expires - time.time() < self.least_lifetime + 1 + machine.created - asked
            machine.renew(None)
            await provider.close()
        await sandbox.destroy()
        await provider.close()


class WithVolumes(Expiring):
    async def test_a_volume_is_mounted(self, provider, cloud):
        volumes = {await provider.create_volume("cache"): "/cache"}
        sandbox, machine = await with_machine(provider, cloud, volumes=volumes)
        assert self.mounted.items() <= machine.facts.items()
        await sandbox.destroy()


class TestE2B(WithVolumes):
    name, stand_in, retry_after = "e2b", E2B, None
    sent_for_hosts = {"network": {"allowOut": HOSTS, "denyOut": ["0.0.0.0/0"]}}
    asked = {"image": "mine", "network": False, "resources": SIZE}
    sent = {"templateID": "mine", "allow_internet_access": False, "cpuCount": 2, "memoryMB": 1024}
    mounted = {"volumeMounts": [{"name": "cache", "path": "/cache"}]}

    async def test_replicas_keep_to_one_creation_a_second(self, provider, cloud, monkeypatch):
        monkeypatch.setattr(cloud, "seconds_between_creations", 1)
        before = set(cloud.machines)
        replicas = await asyncio.gather(*(provider.create() for _ in range(3)))
        assert set(cloud.machines) - before == {sandbox.id for sandbox in replicas}
        await asyncio.gather(*(sandbox.destroy() for sandbox in replicas))


class TestDaytona(WithVolumes):
    name, stand_in, least_lifetime = "daytona", Daytona, 60
    sent_for_hosts = {"domainAllowList": "example.com,*.example.org", "networkBlockAll": False}
    asked = {"image": "mine", "network": False, "region": "eu"}
    sent = {"snapshot": "mine", "networkBlockAll": True, "target": "eu", "ttlMinutes": 5}
    mounted = {"volumes": [{"volumeId": "cache", "mountPath": "/cache"}]}


class TestFly(SleepsWhenIdle, OnService):
    name, stand_in, retry_after = "fly", Fly, None
    sent_for_hosts = {
        "rules": [
            *({"domain": host, "action": "allow"} for host in HOSTS),
            {"domain": "*", "action": "deny"},
        ]
    }
    asked = {"network": True}

    def is_held(self, cloud, sandbox):
        (machine,) = (m for m in cloud.machines.values() if m.facts["name"] == sandbox.id)
        return machine.path(".task").exists()

    async def test_a_size_or_a_region_that_it_would_ignore_is_refused(self, provider):
        for option, value in ("resources", SIZE), ("region", "ams"):
            with pytest.raises(UnsupportedOption, match=option):
                await provider.create(**{option: value})

    async def test_a_refusal_halfway_makes_no_second_sprite(self, provider, cloud, monkeypatch):
        monkeypatch.setattr(base, "FIRST_PAUSE", 0.02)
        monkeypatch.setattr(cloud, "retry_after", "0")
        cloud.policies_to_refuse = 1
        sandbox, machine = await with_machine(provider, cloud, network=HOSTS)
        assert machine.facts["rules"] == self.sent_for_hosts["rules"]
        await sandbox.destroy()


class TestVercel(Expiring):
    name, stand_in = "vercel", Vercel
    sent_for_hosts = {"networkPolicy": {"allow": {host: [] for host in HOSTS}}}
    asked = {"image": "i", "region": "iad1", "resources": SIZE}
    sent = {**asked, "resources": {"vcpus": 2, "memory": 1024}, "persistent": False}

    async def test_the_ports_that_are_open_stay_open(self, provider, cloud):
        sandbox, machine = await with_machine(provider, cloud)
        for port in (8000, 9000, 8000):
            assert await sandbox.expose_port(port) == f"https://p{port}.invalid"
        assert machine.facts["ports"] == [8000, 9000]
        with pytest.raises(UnsupportedOption, match="65535"):
            await sandbox.expose_port(80000)
        await sandbox.destroy()


class TestBoxLite(Expiring):
    name, stand_in, retry_after = "boxlite", BoxLite, None
    sent_for_hosts = {"requested_network": {"mode": "enabled", "allow_net": HOSTS}}
    asked = {"image": "i", "user": "u", "resources": SIZE}
    sent = {"image": "i", "user": "u", "cpus": 2, "memory_mib": 1024, "auto_delete": 301}


class TestSandbankCloud(Expiring):
    name, stand_in = "sandbank-cloud", SandbankCloud
    asked, sent = {"resources": SIZE}, {"image": "codebox", **SIZE}

    async def test_a_size_that_it_would_not_get_is_refused(self, provider):
        with pytest.raises(UnsupportedOption, match="1024 at most"):
            await provider.create(resources={"memory_mb": 2048})


class TestCloudflare(Expiring):
    name, stand_in = "cloudflare", Cloudflare

    async def test_a_sandbox_waits_for_a_free_container(self, provider, cloud, monkeypatch, caplog):
        monkeypatch.setattr(cloud, "max_instances", len(cloud.machines) + 1)
        last = await provider.create()
        with monkeypatch.context() as patch, pytest.raises(RateLimited, match="max_instances"):
            patch.setattr(base, "FIRST_PAUSE", base.CREATE_TIMEOUT)
            await provider.create()
        monkeypatch.setattr(base, "FIRST_PAUSE", 0.02)
        waiting = asyncio.create_task(provider.create())
        await eventually(lambda: "raise max_instances" in caplog.text)
        await last.destroy()
        sandbox = await waiting
        assert (await sandbox.exec("echo here")).stdout == "here\n"
        await sandbox.destroy()

    async def test_a_running_command_does_not_bring_back_a_sandbox(self, provider, cloud):
        before = set(cloud.machines)
        sandbox, machine = await with_machine(provider, cloud)
        running = asyncio.create_task(sandbox.exec("touch up; sleep 100"))
        await eventually(machine.path("workspace/up").exists)
        await sandbox.destroy()
        with pytest.raises(SandboxError):
            await running
        assert set(cloud.machines) == before

    async def test_a_container_that_has_ended_is_not_taken_for_an_empty_sandbox(
        self, provider, cloud
    ):
        sandbox, machine = await with_machine(provider, cloud)
        cloud.remove(machine.id)
        with pytest.raises(WrongState, match="files are gone"):
            await provider.get(sandbox.id)
        await sandbox.destroy()

    async def test_a_note_that_cannot_be_read_is_named(self, tmp_path):
        provider = provider_named(self.name, home=tmp_path)
        sandbox = await provider.create()
        (note,) = tmp_path.glob("remote/*/*.json")
        for text, remedy in [(json.dumps({"format": 2}), "[Uu]pgrade"), ("{", "delete it")]:
            note.write_text(text)
            with pytest.raises(ProviderError, match=f"{note.name}.*{remedy}"):
                await provider.list()
        await sandbox.destroy()
        await provider.close()


class TestSbx(SleepsWhenIdle, OnStandIn):
    name, stand_in = "sbx", Sbx

    def is_held(self, cloud, sandbox):
        return cloud.has_session(sandbox.id)

    async def test_a_mounted_folder_is_the_working_folder(self, provider, cloud, tmp_path):
        sandbox = await provider.create(workdir=tmp_path)
        await (await provider.get(sandbox.id)).exec("touch made")
        await sandbox.destroy()
        assert (tmp_path / "made").exists()
        with pytest.raises(UnsupportedOption, match="holds SANDBANK_HOME"):
            await provider.create(workdir=tmp_path.parent)

    @pytest.fixture
    def doomed(self, cloud):
        cloud.doom_next_create()
        return {}

    async def test_it_gets_its_options_and_no_folder_of_the_host(self, provider, cloud):
        sandbox = await provider.create(resources=SIZE, image="i")
        flags = (cloud.folder / sandbox.id / ".flags").read_text().split()
        assert flags == ["--cpus=2", "--memory=1024m", "--template=i", "shell"]
        await sandbox.destroy()
        with pytest.raises(UnsupportedOption, match="network"):
            await provider.create(network=True)

    async def test_a_call_can_be_cancelled_while_the_program_starts(
        self, provider, tmp_path, monkeypatch
    ):
        program = tmp_path / "sbx"
        program.write_text("#!/bin/sh\ncat; exec sleep 100\n")  # `cat` holds the pipes too.
        program.chmod(0o755)
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tmp_path), prepend=":")
            await cancel_at_each_step(provider.why_unusable)

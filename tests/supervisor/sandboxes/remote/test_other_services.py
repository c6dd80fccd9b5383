"""What the suite does not ask of the providers in test_other_clouds.py."""

import asyncio
import contextlib
import json
import os
import time

import pytest

from sandbank_supervisor.sandboxes import (
    ProviderError,
    RateLimited,
    SandboxError,
    UnsupportedOption,
    provider_named,
)
from sandbank_supervisor.sandboxes.remote import base, names
from support.clouds.boxlite import BoxLite
from support.clouds.cloudflare import Cloudflare
from support.clouds.fly import Fly
from support.clouds.guard import loopback_only
from support.clouds.sandbank_cloud import SandbankCloud
from support.clouds.sbx import Sbx
from support.clouds.vercel import Vercel
from support.waiting import eventually

SERVED = {
    "fly": Fly,
    "vercel": Vercel,
    "boxlite": BoxLite,
    "sandbank-cloud": SandbankCloud,
    "cloudflare": Cloudflare,
}
STAND_INS = {**SERVED, "sbx": Sbx}
SIZE = {"cpu": 2, "memory_mb": 1024}


@contextlib.asynccontextmanager
async def serving(name, home):
    with STAND_INS[name]() as cloud, loopback_only(cloud.env):
        provider = provider_named(name, home=home)
        try:
            yield cloud, provider
        finally:
            await provider.close()


@pytest.mark.parametrize("name", [name for name in SERVED if name != "fly"])
async def test_the_lifetime_is_renewed_but_never_far_ahead(name, tmp_path, monkeypatch):
    async with serving(name, tmp_path) as (cloud, provider):
        with monkeypatch.context() as patch:
            patch.setattr(cloud, "remove", lambda _: None)  # A busy machine may renew too late.
            provider.lifetime = cloud.lifetime = 1
            asked = time.time()
            await provider.create()
            (machine,) = cloud.machines.values()
            first = machine.expires
            await eventually(lambda: time.time() > first and machine.expires > first + 0.5)
            assert machine.expires - time.time() < 2 + machine.created - asked


@pytest.mark.parametrize("name", STAND_INS)
async def test_leftovers_are_those_of_a_dead_supervisor(name, tmp_path, monkeypatch):
    reused = os.getppid()  # The dead one's process id has gone to a program that runs.
    async with serving(name, tmp_path) as (cloud, maker):
        kept = [await maker.create(), await maker.create()]  # They fill a page.
        orphan = f"{names.new_name(tmp_path).rsplit('-', 2)[0]}-{reused:x}-00"
        monkeypatch.setattr(base, "new_name", lambda home: orphan)
        left = await maker.create()
        cleaner = provider_named(name, home=tmp_path)
        (found,) = await cleaner.leftovers()
        assert found.id == left.id
        await found.destroy()
        assert {sandbox.id for sandbox in await cleaner.list()} == {s.id for s in kept}
        await cleaner.close()
        with pytest.raises(SandboxError, match=left.id):
            await left.exec("true")
        assert len(cloud.machines) == 2


@pytest.mark.parametrize("name", SERVED)
async def test_refusals_are_raised_and_lose_no_sandbox(name, tmp_path):
    async with serving(name, tmp_path) as (cloud, provider):
        sandbox = await provider.create()
        cloud.refuse_with = 429
        with pytest.raises(RateLimited, match=name) as caught:
            await provider.create()
        assert caught.value.retry_after == (None if name in ("fly", "boxlite") else 7)
        cloud.refuse_with = 401
        with pytest.raises(ProviderError, match=r"check [A-Z_]+(TOKEN|KEY)"):
            await sandbox.destroy()
        cloud.refuse_with = None
        assert [found.id for found in await provider.list()] == [sandbox.id]


@pytest.mark.parametrize(
    ("name", "options", "sent"),
    [
        ("fly", {"region": "ams"}, {"config": {"cpus": 2, "ram_mb": 1024, "region": "ams"}}),
        (
            "vercel",
            {"image": "i", "region": "iad1"},
            {
                "image": "i",
                "region": "iad1",
                "resources": {"vcpus": 2, "memory": 1024},
                "persistent": False,
            },
        ),
        (
            "boxlite",
            {"image": "i", "user": "u"},
            {"image": "i", "user": "u", "cpus": 2, "memory_mib": 1024, "auto_delete": 301},
        ),
        ("sandbank-cloud", {}, {"image": "codebox", **SIZE}),
    ],
)
async def test_options_reach_the_service_and_secrets_no_argument(name, options, sent, tmp_path):
    async with serving(name, tmp_path) as (cloud, provider):
        env = {"KEY": "made-up-secret"}
        sandbox = await provider.create(resources=SIZE, network=True, env=env, **options)
        assert (await sandbox.exec("echo $KEY")).stdout == "made-up-secret\n"
        (machine,) = cloud.machines.values()
        assert {key: machine.facts[key] for key in sent} == sent
        assert "made-up-secret" not in str(machine.commands)
        with pytest.raises(UnsupportedOption, match="pids"):
            await provider.create(resources={"pids": 5})


async def test_sbx_gets_its_options_and_no_folder_of_the_host(tmp_path):
    async with serving("sbx", tmp_path) as (cloud, provider):
        sandbox = await provider.create(resources=SIZE, image="i")
        flags = (cloud.folder / sandbox.id / ".flags").read_text().split()
        assert flags == ["--cpus=2", "--memory=1024m", "--template=i", "shell"]
        with pytest.raises(UnsupportedOption, match="network"):
            await provider.create(network=True)


async def test_sandbank_cloud_refuses_a_size_that_it_would_not_get(tmp_path):
    async with serving("sandbank-cloud", tmp_path) as (_, provider):
        with pytest.raises(UnsupportedOption, match="1024 at most"):
            await provider.create(resources={"memory_mb": 2048})


async def test_vercel_keeps_the_ports_that_are_open(tmp_path):
    async with serving("vercel", tmp_path) as (cloud, provider):
        sandbox = await provider.create()
        for port in (8000, 9000, 8000):
            assert await sandbox.expose_port(port) == f"https://p{port}.invalid"
        assert [machine.facts["ports"] for machine in cloud.machines.values()] == [[8000, 9000]]


async def test_a_running_command_does_not_bring_back_a_cloudflare_sandbox(tmp_path):
    async with serving("cloudflare", tmp_path) as (cloud, provider):
        sandbox = await provider.create()
        (machine,) = cloud.machines.values()
        running = asyncio.create_task(sandbox.exec("touch up; sleep 100"))
        await eventually(machine.path("workspace/up").exists)
        await sandbox.destroy()
        with pytest.raises(SandboxError):
            await running
        assert not cloud.machines


async def test_a_note_that_cannot_be_read_is_named(tmp_path):
    async with serving("cloudflare", tmp_path) as (_, provider):
        await provider.create()
        (note,) = tmp_path.glob("remote/*/*.json")
        for text, remedy in [(json.dumps({"format": 2}), "upgrade"), ("{", "delete it")]:
            note.write_text(text)
            with pytest.raises(ProviderError, match=f"{note.name}.*{remedy}"):
                await provider.list()

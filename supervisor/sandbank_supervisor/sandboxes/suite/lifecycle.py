"""Making, finding and ending sandboxes, and the declared capabilities."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import pytest

from ..errors import CapabilityNotSupported, SandboxError, SandboxNotFound, UnsupportedOption
from ..provider import Capability, Provider
from ..sandbox import Sandbox
from .base import Base

Census = Callable[[], Awaitable[set[str]]]
SAMPLES = {
    "image": "debian",
    "resources": {"cpu": 1},
    "region": "eu",
    "volumes": {"data": "/data"},
    "user": "nobody",
    "network": False,
    "auto_destroy_minutes": 5,
}


class Lifecycle(Base):
    @pytest.fixture
    def doomed(self) -> Mapping[str, Any]:
        """Keywords with which `create` fails halfway. Override it to make a late step fail."""
        return {"timeout": 0.001}

    @pytest.fixture
    def census(self, provider: Provider) -> Census:
        """Tells what exists. Override it to ask the service behind the provider's back."""

        async def listed() -> set[str]:
            return {sandbox.id for sandbox in await provider.list()}

        return listed

    async def test_it_is_usable(self, provider: Provider) -> None:
        assert await provider.why_unusable() is None

    async def test_it_is_found_again(self, provider: Provider, sandbox: Sandbox) -> None:
        again = await provider.get(sandbox.id)
        assert await again.state() == "running"
        line = "id -u; pwd"
        assert await again.exec(line) == await sandbox.exec(line)
        assert sandbox.id in [found.id for found in await provider.list(state="running")]
        assert len(await provider.list(limit=1)) == 1
        assert sandbox.id not in [found.id for found in await provider.leftovers()]

    async def test_a_second_sandbox_is_apart_and_ends_alone(
        self, provider: Provider, sandbox: Sandbox, folder: str
    ) -> None:
        await sandbox.write_file(folder, "")
        other = await provider.create(**self.options)
        try:
            assert (await other.exec(f'test ! -e {folder} && test -z "$GIVEN"')).exit_code == 0
        finally:
            await other.destroy()
        await provider.destroy(other.id)
        assert await other.state() == "terminated"
        assert other.id not in [found.id for found in await provider.list()]
        with pytest.raises(SandboxNotFound):
            await provider.get(other.id)
        with pytest.raises(SandboxError, match=other.id):
            await other.exec("true")
        assert await sandbox.file_exists(folder)

    async def test_a_failure_halfway_through_creating_leaves_nothing(
        self, provider: Provider, census: Census, doomed: Mapping[str, Any]
    ) -> None:
        before = await census()
        with pytest.raises(SandboxError):
            await provider.create(**{**self.options, **doomed})
        assert await census() <= before

    async def test_a_cancelled_creation_leaves_nothing(
        self, provider: Provider, census: Census
    ) -> None:
        before, began = await census(), time.monotonic()
        whole = await provider.create(**self.options)
        duration = time.monotonic() - began
        await whole.destroy()
        for share in (0.2, 0.7):
            creating = asyncio.create_task(provider.create(**self.options))
            await asyncio.wait([creating], timeout=duration * share)
            creating.cancel()
            await asyncio.wait([creating])
            if not creating.cancelled():
                await creating.result().destroy()
            assert await census() <= before

    async def test_an_option_is_never_ignored(self, provider: Provider) -> None:
        refused = {name: value for name, value in SAMPLES.items() if name not in provider.honours}
        for name, value in {**refused, "timeout": 0}.items():
            with pytest.raises(UnsupportedOption, match=f"{provider.name}: .*`{name}`"):
                await provider.create(**{**self.options, name: value})

    async def test_a_missing_capability_raises(self, sandbox: Sandbox) -> None:
        calls: list[tuple[Capability, Callable[[], Awaitable[object]]]] = [
            ("sleep", sandbox.sleep),
            ("sleep", sandbox.wake),
            ("snapshot", sandbox.snapshot),
            ("port.expose", lambda: sandbox.expose_port(8000)),
        ]
        for capability, call in calls:
            if capability not in sandbox.provider.capabilities:
                with pytest.raises(CapabilityNotSupported, match=sandbox.id):
                    await call()

    async def test_a_volume_is_made_listed_and_deleted(
        self, provider: Provider, folder: str
    ) -> None:
        if "volumes" not in provider.capabilities:
            with pytest.raises(CapabilityNotSupported, match="volumes"):
                await provider.create_volume(folder)
            return
        try:
            assert [await provider.create_volume(folder) for _ in range(2)] == [folder, folder]
            assert (await provider.list_volumes()).count(folder) == 1
        finally:
            await provider.delete_volume(folder)
        await provider.delete_volume(folder)
        assert folder not in await provider.list_volumes()
        with pytest.raises(SandboxError, match=f"no volume {folder}"):
            await provider.create(**self.options, volumes={folder: "/data"})

    async def test_the_declared_capabilities_work(
        self, provider: Provider, sandbox: Sandbox, folder: str
    ) -> None:
        """But for snapshots, which outlive a sandbox: test those with the provider."""
        await sandbox.write_file(folder, "kept")
        if "port.expose" in provider.capabilities:
            assert (await sandbox.expose_port(8000)).startswith(("http://", "https://"))
        if "sleep" in provider.capabilities:
            await sandbox.sleep()
            try:
                assert await sandbox.state() == "stopped"
            finally:
                await sandbox.wake()
        assert await sandbox.state() == "running"
        assert await sandbox.read_file(folder) == b"kept"

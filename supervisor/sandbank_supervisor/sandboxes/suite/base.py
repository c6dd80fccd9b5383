"""What the parts of the suite share."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import Any, ClassVar

import pytest
import pytest_asyncio

from ..provider import Provider
from ..sandbox import Sandbox

AWKWARD = "a b\n'$c' é"
PATIENCE = 30


@pytest.mark.asyncio(loop_scope="class")
class Base:
    options: ClassVar[Mapping[str, Any]] = {}
    """Keywords for every `create`, such as an image."""
    large: ClassVar[int] = 3_000_000
    """The bytes of a large file."""

    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @classmethod
    async def sandbox(cls, provider: Provider) -> AsyncIterator[Sandbox]:
        sandbox = await provider.create(**cls.options, env={"GIVEN": AWKWARD, "OTHER": "old"})
        yield sandbox
        await sandbox.destroy()

    @pytest_asyncio.fixture(scope="class", loop_scope="class", autouse=True)
    @classmethod
    async def _close(cls, provider: Provider) -> AsyncIterator[None]:
        yield
        await provider.close()

    @pytest.fixture
    def folder(self) -> str:
        """A name in the shared sandbox that no other test uses."""
        return f"test-{secrets.token_hex(4)}"


async def until(sandbox: Sandbox, condition: str) -> None:
    """Wait until a shell line succeeds."""
    async with asyncio.timeout(PATIENCE):
        while (await sandbox.exec(condition)).exit_code:
            await asyncio.sleep(0.05)


async def until_ended(sandbox: Sandbox, pid_file: str) -> None:
    pid = int(await sandbox.read_file(pid_file))
    await until(sandbox, f"! kill -0 {pid} || grep -q '^State:.Z' /proc/{pid}/status")

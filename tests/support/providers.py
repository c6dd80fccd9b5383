"""The provider suite, with the test of `sandbank clean` that all our own providers pass."""

import asyncio

import pytest
from typer.testing import CliRunner

from sandbank_supervisor.cli import app
from sandbank_supervisor.sandboxes import provider_named
from sandbank_supervisor.sandboxes.suite import ProviderSuite


class OurSuite(ProviderSuite):
    """Subclass it with the provider's `name`."""

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls, tmp_path_factory):
        return provider_named(cls.name, home=tmp_path_factory.mktemp("home"))

    async def leave_behind(self, provider):
        """The ids of new sandboxes that nobody holds."""
        sandbox = await provider.create(**self.options, auto_destroy_minutes=0.001)
        while sandbox.id not in [each.id for each in await provider.leftovers()]:
            await asyncio.sleep(0.02)
        return [sandbox.id]

    @pytest.mark.asyncio(loop_scope="class")
    async def test_clean_removes_what_was_left_and_nothing_else(self, provider, sandbox, census):
        async def clean(*flags):
            env = {"SANDBANK_HOME": str(provider._home)}
            done = await asyncio.to_thread(CliRunner().invoke, app, ["clean", *flags], env=env)
            assert done.exit_code == 0, done.output
            return sorted(done.stdout.splitlines()[:-1])

        before = await census()
        left = sorted(f"{self.name} sandbox {id}" for id in await self.leave_behind(provider))
        assert await clean("--dry-run") == [f"Would remove {each}" for each in left]
        assert await clean() == [f"Removed {each}" for each in left]
        assert await census() == before
        assert await sandbox.state() == "running"

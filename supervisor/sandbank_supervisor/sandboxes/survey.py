"""All providers at once: which work here, and which of their sandboxes are left over."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from .choice import why_unusable
from .errors import ProviderError, SandboxError
from .registry import has_key, missing_setup, provider_named, provider_names
from .sandbox import Provider


@dataclass(frozen=True)
class Finding:
    name: str
    provider: Provider | None
    """None if the provider does not work here."""
    reason: str | None


@contextlib.asynccontextmanager
async def survey(home: Path | None = None) -> AsyncIterator[list[Finding]]:
    """A provider that lacks its extra or its key is neither imported nor asked."""
    async with contextlib.AsyncExitStack() as opened:

        async def examine(name: str) -> Finding:
            if reason := missing_setup(name):
                return Finding(name, None, reason)
            try:
                provider = provider_named(name, home=home)
            except SandboxError as error:
                return Finding(name, None, error.reason)
            opened.push_async_callback(provider.close)
            reason = await why_unusable(provider)
            return Finding(name, None if reason else provider, reason)

        yield await asyncio.gather(*map(examine, provider_names()))


async def sweep(
    home: Path | None = None, *, dry_run: bool = False
) -> tuple[list[str], list[SandboxError]]:
    """Destroy every provider's leftovers. Returns their names, and what went wrong on the way."""
    removed: list[str] = []
    errors: list[SandboxError] = []

    @contextlib.contextmanager
    def noting_errors(name: str) -> Iterator[None]:
        try:
            yield
        except SandboxError as error:
            errors.append(error)
        except Exception as error:  # The other providers' sandboxes must still be removed.
            errors.append(ProviderError(repr(error), name))

    async with survey(home) as findings:
        for found in findings:
            with noting_errors(found.name):
                if found.provider:
                    for sandbox in await found.provider.leftovers():
                        with noting_errors(found.name):
                            if not dry_run:
                                await sandbox.destroy()
                            removed.append(f"{found.name} sandbox {sandbox.id}")
                elif has_key(found.name) and not missing_setup(found.name):
                    raise ProviderError(f"could not look for leftovers: {found.reason}", found.name)
    return removed, errors

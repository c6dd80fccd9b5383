"""Picks a provider from the user's list."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import NoUsableProvider
from .provider import Provider
from .registry import provider_named, provider_names


@dataclass(frozen=True)
class Choice:
    provider: Provider
    passed_over: dict[str, str]
    """For each provider listed earlier, why it does not work here and what would mend that."""


async def choose(names: Sequence[str], *, home: Path | None = None) -> Choice:
    """The first of `names` that works on this machine, and never one that is not listed."""
    listed = [names] if isinstance(names, str) else names
    passed_over: dict[str, str] = {}
    for provider in [provider_named(name, home=home) for name in listed]:
        reason = await provider.why_unusable()
        if reason is None:
            return Choice(provider, passed_over)
        passed_over[provider.name] = reason
    if not passed_over:
        raise NoUsableProvider(f"list at least one provider of: {', '.join(provider_names())}")
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in passed_over.items())
    raise NoUsableProvider(f"none of the listed providers works here:{reasons}")

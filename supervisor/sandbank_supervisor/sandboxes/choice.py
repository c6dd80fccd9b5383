"""Picks a provider from the user's list."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .bubblewrap import BubblewrapProvider
from .errors import NoUsableProvider, UnknownProvider
from .local import LocalProvider
from .provider import Provider

_PROVIDERS = {provider.name: provider for provider in (BubblewrapProvider, LocalProvider)}
PROVIDER_NAMES = tuple(_PROVIDERS)


@dataclass(frozen=True)
class Choice:
    provider: Provider
    passed_over: dict[str, str]
    """For each provider listed earlier, why it does not work here and what would mend that."""


def check_provider_name(name: str) -> None:
    """Raise UnknownProvider, with the nearest valid name, unless `name` is one."""
    if name not in _PROVIDERS:
        nearest = difflib.get_close_matches(name.lower(), PROVIDER_NAMES, n=1, cutoff=0.4)
        hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
        raise UnknownProvider(
            f"there is no provider {name!r}. {hint}The providers are: {', '.join(PROVIDER_NAMES)}"
        )


def provider_named(name: str, *, home: Path | None = None) -> Provider:
    """The provider of that name, whether or not it works here."""
    check_provider_name(name)
    return _PROVIDERS[name](home)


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
        raise NoUsableProvider(f"list at least one provider of: {', '.join(PROVIDER_NAMES)}")
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in passed_over.items())
    raise NoUsableProvider(f"none of the listed providers works here:{reasons}")

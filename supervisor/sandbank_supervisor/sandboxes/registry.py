"""The providers by name. A provider's module is imported only when it is first used."""

import difflib
import importlib.util
import os
import pkgutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sandbank_agent.extras import install_command

from .errors import ProviderError, UnknownProvider
from .sandbox import Provider

ENTRY_POINTS = "sandbank.providers"


@dataclass(frozen=True)
class _Entry:
    target: str
    """MODULE:CLASS. A leading dot means this package."""
    sdk: str | None = None
    """A module that comes with the extra of the provider's name."""
    keys: tuple[str, ...] = ()
    """The variables that the provider needs. Its service is contacted only if the first is set."""


_BUILT_IN = {
    "local": _Entry(".local:LocalProvider"),
    "bubblewrap": _Entry(".bubblewrap:BubblewrapProvider"),
    "docker": _Entry(".docker.provider:DockerProvider", "aiodocker"),
    "e2b": _Entry(".remote.e2b:E2BProvider", "e2b", ("E2B_API_KEY",)),
    "daytona": _Entry(".remote.daytona:DaytonaProvider", "daytona", ("DAYTONA_API_KEY",)),
    "fly": _Entry(".remote.fly:FlyProvider", "sprites", ("SPRITE_TOKEN",)),
    "vercel": _Entry(
        ".remote.vercel:VercelProvider",
        "vercel",
        ("VERCEL_TOKEN", "VERCEL_TEAM_ID", "VERCEL_PROJECT_ID"),
    ),
    "boxlite": _Entry(".remote.boxlite:BoxLiteProvider", "boxlite"),
    "cloudflare": _Entry(
        ".remote.cloudflare:CloudflareProvider",
        "httpx2",
        ("CLOUDFLARE_SANDBOX_KEY", "CLOUDFLARE_SANDBOX_URL"),
    ),
    "sandbank-cloud": _Entry(
        ".remote.sandbank_cloud:SandbankCloudProvider", "httpx2", ("SANDBANK_CLOUD_TOKEN",)
    ),
    "sbx": _Entry(".remote.sbx:SbxProvider"),
}


@cache
def _added() -> dict[str, _Entry]:
    """The providers from other packages. They cannot replace a built-in provider."""
    from importlib.metadata import entry_points

    points = sorted(entry_points(group=ENTRY_POINTS), key=lambda point: point.name)
    return {p.name.lower(): _Entry(p.value) for p in points if p.name.lower() not in _BUILT_IN}


def provider_names() -> list[str]:
    """Sandbank's own providers, then those of other packages, whether or not they work here."""
    return [*_BUILT_IN, *_added()]


def _entry(name: str) -> _Entry:
    if entry := _BUILT_IN.get(name) or _added().get(name):
        return entry
    nearest = difflib.get_close_matches(name.lower(), provider_names(), n=1, cutoff=0.4)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    raise UnknownProvider(
        f"there is no provider {name!r}. {hint}The providers are: {', '.join(provider_names())}"
    )


def check_provider_name(name: str) -> None:
    """Raise UnknownProvider, with the nearest valid name, unless `name` is one."""
    _entry(name)


def _missing_extra(name: str) -> str | None:
    sdk = _entry(name).sdk
    if sdk and not importlib.util.find_spec(sdk):
        return f"its extra is not installed: {install_command(name)}"
    return None


def built_in_keys(name: str) -> tuple[str, ...]:
    """The variables that one of Sandbank's own providers needs, with its API key first."""
    return _BUILT_IN[name].keys if name in _BUILT_IN else ()


def has_key(name: str) -> bool:
    return any(map(os.environ.get, _entry(name).keys[:1]))


def missing_setup(name: str) -> str | None:
    """The extra and the key that the provider still needs. It imports and calls nothing."""
    missing = [reason] if (reason := _missing_extra(name)) else []
    if (keys := _entry(name).keys) and not has_key(name):
        missing.append(f"it has no key: set {', '.join(keys)}")
    return "; ".join(missing) or None


def provider_named(name: str, *, home: Path | None = None) -> Provider:
    """Load a provider, without checking that it works here. Raises ProviderError if that fails."""
    if reason := _missing_extra(name):
        raise ProviderError(reason, name)
    target = _entry(name).target
    try:
        kind = pkgutil.resolve_name(f"{__package__}{target}" if target[0] == "." else target)
        provider = kind(home)
    except Exception as error:  # Another package's code may raise anything.
        remedy = f". To fix this, {install_command(name)}" if _entry(name).sdk else ""
        raise ProviderError(f"cannot load {target}: {error!r}{remedy}", name) from error
    if not isinstance(provider, Provider) or getattr(provider, "name", None) != name:
        raise ProviderError(f"{target} must be a Provider whose `name` is {name!r}", name)
    return provider

"""The scheduler: picks from the user's list the first provider that has what is needed."""

import asyncio
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from .errors import NoUsableProvider, SandboxError, UnsupportedOption
from .options import Options
from .registry import check_provider_name, missing_setup, provider_named, provider_names
from .sandbox import Provider

CHECK_TIMEOUT = 90
"""Seconds in which a provider must say whether it works."""
PROBE_TIMEOUT = 10
"""Seconds in which a sandbox must say whether it has one program."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a piece of work asks of a provider."""

    providers: Sequence[str] | None = None
    """The providers to try, instead of the scheduler's own list."""
    capabilities: Sequence[str] = ()
    programs: Sequence[str] = ()
    """Programs that the sandbox must have. They are looked for in a temporary sandbox."""
    isolated: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Keywords of `create`. `image` may map providers to images; the others get their default."""

    def options_for(self, name: str) -> dict[str, Any]:
        image = self.options.get("image")
        return {**self.options, "image": image.get(name) if isinstance(image, Mapping) else image}


@dataclass(frozen=True)
class Choice:
    provider: Provider
    passed_over: dict[str, str]
    """For each provider that was skipped, the reason and how to fix it."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The keywords for its `create`."""


class Scheduler:
    """Chooses among the listed providers, and never uses any other.

    Providers are tried in the order of `priority`, highest first, which is 0 by default. A provider
    is asked whether it works only when its turn comes, and at most once.
    """

    def __init__(
        self,
        providers: Sequence[str],
        *,
        priority: Mapping[str, int] | None = None,
        home: Path | None = None,
    ) -> None:
        self._names = providers
        self._priority = priority or {}
        self._home = home
        self._loaded: dict[str, Provider] = {}
        self._unusable: dict[str, str | None] = {}
        self._absent: dict[tuple[object, ...], str | None] = {}
        self._asking: dict[str, asyncio.Lock] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for provider in self._loaded.values():
            await provider.close()

    async def choose(self, needs: Needs | None = None) -> Choice:
        """If no provider fits, raises UnsupportedOption for an option, or else NoUsableProvider."""
        needs = needs or Needs()
        reasons: dict[str, str | SandboxError] = {}
        for name in self._order(needs):
            reason = (
                self._why_unsuitable(name, needs)
                or await self._why_unusable(name)
                or await self._preflight(name, needs)
            )
            if not reason:
                return Choice(self._loaded[name], _texts(reasons), needs.options_for(name))
            reasons[name] = reason
        raise _refusal(reasons)

    def check(self, needs: Needs) -> None:
        """Raise the error of `choose`, if it is certain without asking any provider."""
        reasons: dict[str, str | SandboxError] = {}
        for name in self._order(needs):
            if not (reason := self._why_unsuitable(name, needs)):
                return
            reasons[name] = reason
        raise _refusal(reasons)

    def _order(self, needs: Needs) -> list[str]:
        names = self._names if needs.providers is None else needs.providers
        listed = [names] if isinstance(names, str) else names
        for name in (*listed, *self._priority):
            check_provider_name(name)
        return sorted(listed, key=lambda name: -self._priority.get(name, 0))

    def _why_unsuitable(self, name: str, needs: Needs) -> str | SandboxError | None:
        if reason := self._unusable.get(name) or missing_setup(name):
            return reason
        try:
            if name not in self._loaded:
                self._loaded[name] = provider_named(name, home=self._home)
            provider = self._loaded[name]
            provider.validate(Options(**needs.options_for(name)))
        except SandboxError as error:
            return error
        if lacking := [each for each in needs.capabilities if each not in provider.capabilities]:
            return f"it lacks the capability {', '.join(lacking)}"
        if needs.isolated and not provider.isolates:
            return "it isolates nothing, and a child may not leave its parent's isolation"
        return None

    async def _why_unusable(self, name: str) -> str | None:
        async with self._asking.setdefault(name, asyncio.Lock()):
            if name not in self._unusable:
                self._unusable[name] = await why_unusable(self._loaded[name])
        return self._unusable[name]

    async def _preflight(self, name: str, needs: Needs) -> str | None:
        if not needs.programs:
            return None
        options = needs.options_for(name)
        path = options.get("env", {}).get("PATH")
        key = name, options["image"], path, repr(options.get("mounts")), *needs.programs
        async with self._asking[name]:
            if key not in self._absent:
                self._absent[key] = await _probe(self._loaded[name], options, needs.programs)
        return self._absent[key]


async def why_unusable(provider: Provider) -> str | None:
    try:
        async with asyncio.timeout(CHECK_TIMEOUT):
            return await provider.why_unusable()
    except SandboxError as error:
        return error.reason
    except TimeoutError:
        return f"it did not answer within {CHECK_TIMEOUT} s"
    except Exception as error:  # One provider's fault must not hide the others.
        return f"its check failed: {error!r}"


async def _probe(
    provider: Provider, options: Mapping[str, Any], programs: Sequence[str]
) -> str | None:
    absent = []
    try:
        sandbox = await provider.create(**options)
        try:
            for program in programs:
                line = f"command -v -- {shlex.quote(program)}"
                if (await sandbox.exec(line, timeout=PROBE_TIMEOUT)).exit_code:
                    absent.append(program)
        finally:
            await sandbox.destroy()
    except SandboxError as error:
        return f"a trial sandbox failed: {error.reason}"
    return f"its sandboxes lack the program {', '.join(absent)}" if absent else None


def _texts(reasons: Mapping[str, str | SandboxError]) -> dict[str, str]:
    return {name: why if isinstance(why, str) else why.reason for name, why in reasons.items()}


def _refusal(reasons: Mapping[str, str | SandboxError]) -> SandboxError:
    if not reasons:
        return NoUsableProvider(f"list at least one provider of: {', '.join(provider_names())}")
    lines = "".join(f"\n  {name}: {reason}" for name, reason in _texts(reasons).items())
    if any(isinstance(reason, UnsupportedOption) for reason in reasons.values()):
        return UnsupportedOption(f"none of the listed providers can make this sandbox:{lines}")
    return NoUsableProvider(f"none of the listed providers works here:{lines}")


async def choose(names: Sequence[str], *, home: Path | None = None) -> Choice:
    """The first of `names` that works on this machine, and never one that is not listed."""
    return await Scheduler(names, home=home).choose()

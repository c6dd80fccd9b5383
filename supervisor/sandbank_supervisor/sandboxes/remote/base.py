"""What all remote providers share. A subclass supplies the calls that start with `_`."""

import asyncio
import builtins
import contextlib
import importlib.util
import logging
import math
import os
import re
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from ...extras import install_command
from ...waiting import cancel_and_wait, keep_running
from ..errors import (
    ProviderError,
    RateLimited,
    SandboxError,
    SandboxNotFound,
    UnsupportedOption,
    WrongState,
)
from ..gateway.allowlist import as_address
from ..process import TIME_IS_UP
from ..provider import Options, Provider, State
from ..sandbox import Sandbox
from .channel import Channel, bounded
from .names import PREFIX, is_orphan, new_name
from .sandbox import RemoteSandbox

LABELS = {"sandbank": "1"}
NAME_LABEL = "sandbank-name"
ALWAYS_HONOURED = frozenset({"env", "timeout", "auto_destroy_minutes"})
CALL_TIMEOUT = 120
CREATE_TIMEOUT = 300
CLEANUP_TIMEOUT = 30
CLEANUP_PAUSE = 5.0

logger = logging.getLogger("sandbank.supervisor")


@dataclass(frozen=True)
class Record:
    """What the service says of a sandbox. `name` is the one that `_make` was given."""

    id: str
    name: str
    state: State
    created: float


def labels(name: str) -> dict[str, str]:
    return {**LABELS, NAME_LABEL: name}


def size_of(options: Options) -> dict[str, int]:
    return {name: int(value) for name, value in (options.resources or {}).items()}


def error_for_status(status: int, text: str, headers: Mapping[str, str] = {}) -> SandboxError:
    """Our error for an HTTP refusal."""
    if status == 429:
        after = {name.lower(): value for name, value in headers.items()}.get("retry-after", "")
        return RateLimited(text, retry_after=float(after) if after.isdecimal() else None)
    return SandboxNotFound(text) if status in (404, 410) else ProviderError(f"{status}: {text}")


class RemoteProvider(Provider):
    """Belongs to the event loop that first uses it. Import the SDK inside the methods."""

    honours = ALWAYS_HONOURED
    modules: ClassVar[tuple[str, ...]] = ()
    """The top-level modules that the provider's extra installs."""
    variables: ClassVar[tuple[str, ...]] = ()
    """The variables that must be set. Their values are hidden in errors."""
    resources: ClassVar[tuple[str, ...] | None] = None
    """If given, the only keys of `Options.resources`. Each takes a whole number."""
    online: ClassVar[bool] = True
    """Whether its sandboxes have the internet unasked, which satisfies `network=True`."""
    lifetime: float | None = 300
    """Seconds that a sandbox outlives its supervisor. None if the service has no expiry."""

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(home)
        self._channels: dict[str, Channel] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._timed_out: set[str] = set()

    @abstractmethod
    async def _make(self, name: str, options: Options) -> str:
        """Start a sandbox with `labels(name)` or that name, for `lifetime`, and return its id.

        `env`, `timeout` and `auto_destroy_minutes` are taken care of.
        """

    @abstractmethod
    async def _records(self) -> builtins.list[Record]:
        """Every page of the sandboxes that have `LABELS`, or a name that starts with `PREFIX`."""

    @abstractmethod
    async def _connect(self, sandbox_id: str) -> Channel: ...

    @abstractmethod
    async def _remove(self, sandbox_id: str) -> None:
        """For one that is gone, it may raise what translates to SandboxNotFound."""

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        """Let the sandbox expire `seconds` from now. Needed unless `lifetime` is None."""
        raise NotImplementedError

    async def _expose(self, sandbox_id: str, port: int) -> str:
        """Needed for the capability port.expose."""
        raise NotImplementedError

    def _translate(self, error: Exception) -> SandboxError | None:
        """Our error for one of the SDK's, without provider and id. None means ProviderError."""
        return None

    @contextlib.contextmanager
    def errors(self, sandbox_id: str | None = None) -> Iterator[None]:
        """Raise whatever goes wrong as a SandboxError that names provider and sandbox."""
        try:
            yield
        except Exception as error:
            if isinstance(error, SandboxError) and error.provider:
                raise
            ours = error if isinstance(error, SandboxError) else self._translate(error)
            ours = ours or ProviderError(f"{type(error).__name__}: {error}".removesuffix(": "))
            text = str(ours)
            if sandbox_id in self._timed_out:
                text = f"{TIME_IS_UP}: {text}"
            for name in self.variables:
                if len(value := os.environ.get(name, "")) >= 8:
                    text = text.replace(value, f"${name}")
            SandboxError.__init__(ours, text, self.name, sandbox_id)
            if ours is error:
                raise
            raise ours from error

    @contextlib.asynccontextmanager
    async def calling(self, sandbox_id: str | None = None) -> AsyncIterator[None]:
        """Around a call to the service: `errors`, and a limit on its time."""
        with self.errors(sandbox_id):
            try:
                async with bounded(CALL_TIMEOUT):
                    yield
            except TimeoutError as error:
                raise ProviderError(str(error) or "the service did not answer in time") from error

    async def why_unusable(self) -> str | None:
        if not all(importlib.util.find_spec(module) for module in self.modules):
            return f"its extra is not installed: {install_command(self.name)}"
        if unset := [name for name in self.variables if not os.environ.get(name)]:
            return f"set {' and '.join(unset)}"
        return None

    def validate(self, options: Options) -> None:
        is_given_anyway = options.network is True and self.online
        super().validate(replace(options, network=None) if is_given_anyway else options)
        for entry in options.allow_list.entries if options.allow_list else ():
            if entry.port or as_address(entry.host):
                problem = f"its own allow-list takes only names without a port, and not {entry}"
                raise UnsupportedOption(f"`network`: {problem}", self.name)
        for name, value in (options.resources or {}).items():
            if self.resources and not (name in self.resources and value > 0 and value % 1 == 0):
                problem = f"`resources` takes whole numbers above 0 for {', '.join(self.resources)}"
                raise UnsupportedOption(f"{problem}, and not {name} = {value}", self.name)
        for name in options.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                problem = f"name the variable {name!r} with letters, digits and '_' alone"
                raise UnsupportedOption(problem, self.name)

    async def _create(self, options: Options) -> Sandbox:
        if reason := await self.why_unusable():
            raise ProviderError(reason, self.name)
        with self.errors():
            name, limit = new_name(self._home), options.timeout or CREATE_TIMEOUT
        making = asyncio.create_task(self._make(name, options))
        try:
            async with asyncio.timeout(limit):
                await asyncio.wait([making])
                with self.errors():
                    sandbox = RemoteSandbox(self, making.result(), options.allow_list)
                end = time.monotonic() + (options.auto_destroy_minutes or math.inf) * 60
                keeping = keep_running("Renewing a sandbox", partial(self._keep, sandbox.id, end))
                self._keepers[sandbox.id] = asyncio.create_task(keeping)
                await sandbox.attach(options.env)
        except BaseException as error:
            await asyncio.shield(self._abandon(name, making))
            if isinstance(error, TimeoutError):
                raise ProviderError(f"no sandbox was ready after {limit} s", self.name) from None
            raise
        return sandbox

    async def _abandon(self, name: str, making: asyncio.Task[str]) -> None:
        """The service may have made the sandbox although its answer never came, or may yet."""
        try:
            async with asyncio.timeout(CLEANUP_TIMEOUT):
                while True:
                    answered, _ = await asyncio.wait([making], timeout=CLEANUP_PAUSE)
                    if answered and not making.cancelled() and not making.exception():
                        found = [making.result()]
                    else:
                        found = [each.id for each in await self._ours() if each.name == name]
                    if found or answered:
                        break
                await cancel_and_wait(making)
                for sandbox_id in found:
                    await self.destroy(sandbox_id)
        except (SandboxError, TimeoutError) as error:
            reason = str(error) or f"the service gave no answer in {CLEANUP_TIMEOUT} s"
            logger.warning("Sandbox %s may be left; run `sandbank clean`: %s", name, reason)
        finally:
            await cancel_and_wait(making)

    async def _keep(self, sandbox_id: str, end: float) -> None:
        """Renew the lifetime while this process lives, and destroy the sandbox at `end`."""
        while self.lifetime and end - time.monotonic() > self.lifetime / 5:
            await asyncio.sleep(self.lifetime / 5)
            try:
                with self.errors(sandbox_id):
                    async with bounded(max(self.lifetime / 5, 5)):
                        await self._renew(sandbox_id, math.ceil(self.lifetime))
            except SandboxNotFound:
                return
            except SandboxError as error:
                logger.warning("A sandbox's lifetime was not renewed: %s", error)
        if end < math.inf:
            await asyncio.sleep(end - time.monotonic())
            self._keepers.pop(sandbox_id, None)
            self._timed_out.add(sandbox_id)
            try:
                await self.destroy(sandbox_id)
            except SandboxError as error:
                logger.warning("A sandbox's time is up, but it was not destroyed: %s", error)

    async def channel(self, sandbox_id: str) -> Channel:
        if sandbox_id not in self._channels:
            with self.errors(sandbox_id):
                try:
                    channel = await self._connect(sandbox_id)
                except Exception as error:
                    if isinstance(self._translate(error) or error, SandboxNotFound):
                        raise WrongState("the sandbox is terminated") from error
                    raise
                if self._channels.setdefault(sandbox_id, channel) is not channel:
                    await channel.close()
        return self._channels[sandbox_id]

    async def _ours(self) -> builtins.list[Record]:
        async with self.calling():
            records = await self._records()
        return [r for r in records if r.name.startswith(PREFIX) and r.state != "terminated"]

    async def record(self, sandbox_id: str) -> Record:
        for record in await self._ours():
            if record.id == sandbox_id:
                return record
        raise SandboxNotFound("there is no such sandbox of Sandbank's", self.name, sandbox_id)

    async def get(self, sandbox_id: str) -> Sandbox:
        sandbox = RemoteSandbox(self, sandbox_id)
        if (await self.record(sandbox_id)).state == "running":
            await sandbox.attach()
        return sandbox

    async def list(
        self, state: State | None = None, limit: int | None = None
    ) -> builtins.list[Sandbox]:
        records = sorted(await self._ours(), key=lambda record: record.created)
        wanted = [record for record in records if state in (None, record.state)]
        return [RemoteSandbox(self, record.id) for record in wanted[:limit]]

    async def destroy(self, sandbox_id: str) -> None:
        if keeper := self._keepers.pop(sandbox_id, None):
            keeper.cancel()
        try:
            with contextlib.suppress(SandboxNotFound):
                async with self.calling(sandbox_id):
                    await self._remove(sandbox_id)
        finally:
            if channel := self._channels.pop(sandbox_id, None):
                with self.errors(sandbox_id):
                    await channel.close()

    async def leftovers(self) -> builtins.list[Sandbox]:
        return [
            RemoteSandbox(self, r.id) for r in await self._ours() if is_orphan(r.name, self._home)
        ]

    async def close(self) -> None:
        """Also ends the renewals, so what was not destroyed expires."""
        while self._keepers:
            self._keepers.popitem()[1].cancel()
        while self._channels:
            with self.errors():
                await self._channels.popitem()[1].close()

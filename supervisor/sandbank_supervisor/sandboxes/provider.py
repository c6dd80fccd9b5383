"""What a provider of sandboxes does, and what it can be asked for."""

import builtins
import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from sandbank_relay.home import default_home

from .errors import CapabilityNotSupported, UnsupportedOption
from .gateway import AllowList

if TYPE_CHECKING:
    from .sandbox import Sandbox

State = Literal["creating", "running", "stopped", "error", "terminated"]
Capability = Literal["exec.stream", "sleep", "volumes", "snapshot", "port.expose"]


@dataclass(frozen=True)
class Mount:
    """A file or folder of the host, read-only at `target`: by default its own absolute path.

    With `must_protect=False`, a provider that isolates nothing may leave it writable.
    """

    source: str | os.PathLike[str]
    target: str | None = None
    must_protect: bool = True


@dataclass(frozen=True)
class Overlay:
    """Shows a folder of the host inside the working folder, writable, without copying it."""

    source: Path
    """The sandbox never changes this folder, and nothing else may while the sandbox lives."""
    target: str
    """A folder that exists in `workdir`, as a relative path without links."""
    changes: Path
    """An existing folder of one sandbox's own. What the sandbox writes is kept in its `upper`."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Provider.create`. What is None or empty is left to the provider."""

    workdir: str | os.PathLike[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    network: bool | Sequence[str] | None = None
    mounts: Sequence[Mount] = ()
    overlays: Sequence[Overlay] = ()
    image: str | None = None
    resources: Mapping[str, float] | None = None
    region: str | None = None
    volumes: Mapping[str, str] | None = None
    user: str | None = None
    auto_destroy_minutes: float | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.network is not None and not self.network:
            object.__setattr__(self, "network", False)  # An empty list allows nothing.

    @property
    def allow_list(self) -> AllowList | None:
        """`network`, if it is a list of hosts. Raises ValueError for a list that cannot work."""
        if isinstance(self.network, str):
            raise ValueError('expected a list of hosts, such as ["pypi.org"]')
        return None if isinstance(self.network, bool | None) else AllowList(self.network)

    @property
    def allowed_hosts(self) -> list[str]:
        """The entries of `allow_list` in their plain spelling, or none if there is no list."""
        return list(map(str, self.allow_list.entries)) if self.allow_list else []


class Provider(ABC):
    """Makes sandboxes of one kind. It never retries, caches or falls back unseen."""

    name: ClassVar[str]
    isolation: ClassVar[str]
    """What its sandboxes are kept from, as a phrase to stand in brackets."""
    isolates: ClassVar[bool] = True
    capabilities: ClassVar[frozenset[Capability]]
    honours: ClassVar[frozenset[str]]
    """The fields of `Options` that it acts on."""
    takes_allow_list: ClassVar[bool] = False
    """Whether it can limit a sandbox to a list of hosts, given as `network`."""

    def __init__(self, home: Path | None = None) -> None:
        """Cheap, and asks nobody. `home` is Sandbank's data folder."""
        self._home = Path(home or default_home()).resolve()

    def require(self, capability: Capability, sandbox_id: str | None = None) -> None:
        if capability not in self.capabilities:
            raise self.lacks(capability, sandbox_id)

    def lacks(self, capability: Capability, sandbox_id: str | None = None) -> Exception:
        has = ", ".join(sorted(self.capabilities)) or "none"
        message = f"the capability {capability} is missing (this provider has: {has})"
        return CapabilityNotSupported(message, self.name, sandbox_id)

    def validate(self, options: Options) -> None:
        """Raise UnsupportedOption unless every given option can be honoured."""
        try:
            allow_list = options.allow_list
        except ValueError as error:
            raise UnsupportedOption(f"`network`: {error}", self.name) from None
        if allow_list and not self.takes_allow_list:
            raise UnsupportedOption(
                "cannot limit `network` to a list of hosts: use another provider, such as "
                "bubblewrap or docker",
                self.name,
            )
        for option in dataclasses.fields(options):
            given = getattr(options, option.name) not in (None, (), [], {})
            is_allow_list = option.name == "network" and allow_list
            if given and option.name not in self.honours and not is_allow_list:
                raise UnsupportedOption(
                    f"cannot honour `{option.name}`: leave it out, or use another provider",
                    self.name,
                )
        for name in ("timeout", "auto_destroy_minutes"):
            if (value := getattr(options, name)) is not None and not value > 0:
                raise UnsupportedOption(f"`{name}` must be above 0, not {value}", self.name)
        for name, value in options.env.items():
            if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
                raise UnsupportedOption(
                    f"the variable {name!r} needs a name without '=' and a text value without NUL",
                    self.name,
                )

    async def create(self, **options: Any) -> "Sandbox":
        """Make a running sandbox from the fields of `Options`.

        A failure, a timeout or cancellation removes the half-made sandbox.
        """
        checked = Options(**options)
        self.validate(checked)
        return await self._create(checked)

    @abstractmethod
    async def _create(self, options: Options) -> "Sandbox": ...

    @abstractmethod
    async def why_unusable(self) -> str | None:
        """None if the provider works on this machine; otherwise the cause and its remedy."""

    @abstractmethod
    async def get(self, sandbox_id: str) -> "Sandbox":
        """Reconnect to a sandbox, whichever process made it, or raise SandboxNotFound."""

    @abstractmethod
    async def list(
        self, state: State | None = None, limit: int | None = None
    ) -> builtins.list["Sandbox"]:
        """The sandboxes that have not been destroyed, oldest first."""

    @abstractmethod
    async def destroy(self, sandbox_id: str) -> None:
        """Return once none of the sandbox's processes is left. What is already gone succeeds."""

    async def can_overlay(self) -> bool:
        """Whether `overlays` work on this machine."""
        return False

    async def fingerprint(self, options: Options) -> str:
        """A text that changes when packages installed in such a sandbox may no longer work."""
        return options.image or ""

    async def create_volume(self, name: str) -> str:
        """Make an empty volume, unless it is there, and return its name."""
        raise self.lacks("volumes")

    async def list_volumes(self) -> builtins.list[str]:
        raise self.lacks("volumes")

    async def delete_volume(self, name: str) -> None:
        """Remove a volume and its files. One that is already gone succeeds."""
        raise self.lacks("volumes")

    async def leftovers(self) -> builtins.list["Sandbox"]:
        """What `sandbank clean` may destroy: sandboxes of this home that no live process holds."""
        return await self.list(state="terminated")

    async def close(self) -> None:  # noqa: B027
        """Let go of connections. Sandboxes stay as they are."""

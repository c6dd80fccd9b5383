"""What a sandbox can be asked for, and the checks of those options that providers share."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .errors import UnsupportedOption
from .gateway import AllowList

WORKDIR = Path("/sandbox")
"""Where an isolated sandbox on this machine sees its working folder."""
PRIVATE = Path("/run/sandbank")
"""Where such a sandbox sees Sandbank's own files."""
RESERVED_PATHS = (WORKDIR, PRIVATE, Path("/proc"), Path("/dev"))
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MEGABYTE = 1 << 20
SMALLEST_LIMITS = {"cpu": 0.01, "memory_mb": 32, "pids": 8}
"""The `resources` that a sandbox on this machine can have, with the minimum of each."""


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
    """The sandbox never changes this folder. Nothing else may change it while the sandbox lives."""
    target: str
    """A folder that exists in `workdir`, as a relative path without links."""
    changes: Path
    """An existing folder for this sandbox alone. The sandbox's writes go to its `upper` folder."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Provider.create`. None or empty means the provider's default."""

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
    runner: str | None = None
    """The coding agent that will run in it. This is only a hint, so no provider refuses it."""

    def __post_init__(self) -> None:
        if self.network is not None and not self.network:
            object.__setattr__(self, "network", False)  # An empty list allows nothing.

    @property
    def lifetime(self) -> float | None:
        """`auto_destroy_minutes`, in seconds."""
        return self.auto_destroy_minutes and self.auto_destroy_minutes * 60

    @property
    def allow_list(self) -> AllowList | None:
        """`network`, if it is a list of hosts. Raises ValueError for a list that cannot work."""
        if isinstance(self.network, str):
            raise ValueError('expected a list of hosts, such as ["pypi.org"]')
        return None if isinstance(self.network, bool | None) else AllowList(self.network)

    @property
    def allowed_hosts(self) -> list[str]:
        """The entries of `allow_list` in their plain spelling, or an empty list."""
        return list(map(str, self.allow_list.entries)) if self.allow_list else []


def source_and_target(mount: Mount) -> tuple[Path, Path]:
    source = Path(mount.source).expanduser()
    return source.resolve(), Path(os.path.normpath(mount.target or source.absolute()))


def check_sources(options: Options, provider: str) -> None:
    if options.workdir is not None and not Path(options.workdir).is_dir():
        raise UnsupportedOption(f"`workdir` is not a folder: {options.workdir}", provider)
    for mount in options.mounts:
        if not Path(mount.source).expanduser().exists():
            raise UnsupportedOption(f"cannot mount {mount.source}: it does not exist", provider)


def check_limits(options: Options, provider: str) -> None:
    for resource, amount in (options.resources or {}).items():
        if resource not in SMALLEST_LIMITS:
            message = f"`resources` has no {resource!r}, only: {', '.join(SMALLEST_LIMITS)}"
            raise UnsupportedOption(message, provider)
        least = SMALLEST_LIMITS[resource]
        if not (isinstance(amount, int | float) and least <= amount < math.inf):
            message = f"{resource} in `resources` must be at least {least}, not {amount!r}"
            raise UnsupportedOption(message, provider)


def check_isolation(options: Options, home: Path, provider: str) -> None:
    for mount in options.mounts:
        source, target = source_and_target(mount)
        exposes = source == home or source.is_relative_to(home / "sandboxes")
        if problem := "it would show other sandboxes" if exposes else why_not_mountable_at(target):
            raise UnsupportedOption(f"cannot mount {mount.source}: {problem}", provider)


def why_not_mountable_at(target: Path) -> str | None:
    if not target.is_absolute():
        return f"its target {target} is not an absolute path"
    if any(target.is_relative_to(own) or own.is_relative_to(target) for own in RESERVED_PATHS):
        return f"the sandbox needs {target} for itself, so choose another target"
    return None

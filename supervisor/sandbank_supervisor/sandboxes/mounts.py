"""Where an isolated sandbox sees things of this machine, and what it may not be shown."""

import os
from pathlib import Path

from .errors import UnsupportedOption
from .provider import Mount, Options

WORKDIR = Path("/sandbox")
PRIVATE = Path("/run/sandbank")
OURS = (WORKDIR, PRIVATE, Path("/proc"), Path("/dev"))


def ends(mount: Mount) -> tuple[Path, Path]:
    source = Path(mount.source).expanduser()
    return source.resolve(), Path(os.path.normpath(mount.target or source.absolute()))


def check_sources(options: Options, provider: str) -> None:
    if options.workdir is not None and not Path(options.workdir).is_dir():
        raise UnsupportedOption(f"`workdir` is not a folder: {options.workdir}", provider)
    for mount in options.mounts:
        if not Path(mount.source).expanduser().exists():
            raise UnsupportedOption(f"cannot mount {mount.source}: it does not exist", provider)


def check_isolation(options: Options, home: Path, provider: str) -> None:
    for mount in options.mounts:
        source, target = ends(mount)
        exposes = source == home or source.is_relative_to(home / "sandboxes")
        if problem := "it would show other sandboxes" if exposes else why_not_at(target):
            raise UnsupportedOption(f"cannot mount {mount.source}: {problem}", provider)


def why_not_at(target: Path) -> str | None:
    if not target.is_absolute():
        return f"its target {target} is not an absolute path"
    if any(target.is_relative_to(own) or own.is_relative_to(target) for own in OURS):
        return f"the sandbox needs {target} for itself, so choose another target"
    return None

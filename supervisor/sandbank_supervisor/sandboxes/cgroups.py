"""Linux control groups, versions 1 and 2, which limit the resources of a `bubblewrap` sandbox.

The limits are set on a group of the sandbox's own, and its processes run in a child of that group.
They therefore cannot reach the limits, even from a cgroup namespace that they make themselves.
"""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .options import MEGABYTE

PROC = Path("/proc/self")
CONTROLLERS = {"memory_mb": "memory", "pids": "pids", "cpu": "cpu"}
CHILD = "processes"
CPU_PERIOD = 100_000
"""Microseconds in which a group's share of processor time is measured."""
REMOVAL_TIMEOUT = 5.0
JOIN = 'while [ "$1" != -- ]; do echo $$ >"$1" || exit; shift; done; shift; exec "$@"'
REMEDY = (
    "Under systemd, start Sandbank with `systemd-run --user --scope -p Delegate=yes sandbank ...`, "
    "or give its service `Delegate=yes` and `DelegateSubgroup=main`. A container needs a writable "
    "/sys/fs/cgroup. Or use the provider docker"
)


class Unavailable(Exception):
    """This process may not make a control group for a resource. The message has the remedy."""


@dataclass(frozen=True)
class ControlGroup:
    folders: Mapping[str, str]
    """For each limited resource, the group's folder. In version 2 they are all the same."""

    @classmethod
    def named(cls, name: str, resources: Iterable[str]) -> Self:
        """Decide where the group will be, without making it. Raises Unavailable."""
        return cls({resource: str(parent_for(resource) / name) for resource in resources})

    def create(self, limits: Mapping[str, float]) -> None:
        for resource, amount in limits.items():
            folder = Path(self.folders[resource])
            if is_version_2 := _is_version_2(folder.parent):
                _enable(CONTROLLERS[resource], folder.parent)
            folder.mkdir(exist_ok=True)
            for name, value in _settings(resource, amount, is_version_2).items():
                # A kernel that does not account for swap has no file for it.
                if (folder / name).exists() or not re.search("swap|memsw", name):
                    _write(folder / name, value)
            (folder / CHILD).mkdir(exist_ok=True)

    def wrapper(self) -> list[str]:
        """The start of a command line, which runs the rest of the line in this group."""
        lists = {f"{folder}/{CHILD}/cgroup.procs" for folder in self.folders.values()}
        return ["/bin/sh", "-c", JOIN, "sh", *sorted(lists), "--"]

    def memory_kills(self) -> int:
        """How many processes the kernel has killed for memory. It is 0 once the group is gone."""
        for name in ("memory.events", f"{CHILD}/memory.oom_control"):
            with contextlib.suppress(OSError):
                return count_memory_kills(Path(self.folders["memory_mb"], name).read_text()) or 0
        return 0

    def remove(self) -> None:
        """Blocks while the group's last processes exit. A group that is gone is no error."""
        deadline = time.monotonic() + REMOVAL_TIMEOUT
        for top in set(self.folders.values()):
            for folder, _, _ in os.walk(top, topdown=False):
                while os.path.exists(folder):
                    try:
                        os.rmdir(folder)
                    except OSError as error:
                        is_temporary = error.errno in (errno.EBUSY, errno.ENOENT, errno.ENODEV)
                        if not is_temporary or time.monotonic() > deadline:
                            raise
                        time.sleep(0.005)


def count_memory_kills(counters: str) -> int | None:
    """Read a group's `memory.events` or, in version 1, its `memory.oom_control`."""
    found = re.search(r"^oom_kill (\d+)", counters, re.MULTILINE)
    return int(found[1]) if found else None


def parent_for(resource: str) -> Path:
    """The group under which this process may make one that limits `resource`."""
    controller = CONTROLLERS[resource]
    folder = _own_group(controller)
    if folder and _is_version_2(folder):
        # In version 2 a group with processes cannot have limited children, unless it is the root.
        if (folder / "cgroup.type").exists():
            folder = folder.parent
        if controller not in _words(folder / "cgroup.controllers"):
            folder = None
    if not folder:
        raise Unavailable(f"this process has no control group for {controller}. {REMEDY}")
    if not (os.access(folder, os.W_OK) and os.access(folder / "cgroup.procs", os.W_OK)):
        raise Unavailable(f"this user may not make a control group in {folder}. {REMEDY}")
    return folder


def _own_group(controller: str) -> Path | None:
    """This process's group for a controller: in version 1 if that has it, or else in version 2."""
    paths: dict[str, Path] = {}
    for line in _lines(PROC / "cgroup"):
        _, names, path = line.split(":", 2)
        paths |= dict.fromkeys(names.split(","), Path(path))
    is_version_1 = controller in paths
    own = paths.get(controller if is_version_1 else "")
    for line in _lines(PROC / "mountinfo"):
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        has_controller = kind == "cgroup" and controller in options.split(",")
        fits = has_controller if is_version_1 else kind == "cgroup2"
        if fits and own and own.is_relative_to(root):
            return Path(mount_point, own.relative_to(root))
    return None


def _settings(resource: str, amount: float, is_version_2: bool) -> dict[str, object]:
    """The files to write, in order. A sandbox gets no swap."""
    size, quota = round(amount * MEGABYTE), round(amount * CPU_PERIOD)
    match resource, is_version_2:
        case "memory_mb", True:
            return {"memory.max": size, "memory.swap.max": 0}
        case "memory_mb", False:
            return {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        case "cpu", True:
            return {"cpu.max": f"{quota} {CPU_PERIOD}"}
        case "cpu", False:
            return {"cpu.cfs_period_us": CPU_PERIOD, "cpu.cfs_quota_us": quota}
    return {"pids.max": round(amount)}


def _enable(controller: str, parent: Path) -> None:
    if controller not in _words(enabled := parent / "cgroup.subtree_control"):
        _write(enabled, f"+{controller}")


def _write(file: Path, value: object) -> None:
    try:
        file.write_text(str(value))
    except OSError as error:  # For instance, a child may not have more CPU than its parent.
        raise OSError(f"the kernel refuses {value} for {file}: {error.strerror}") from error


def _is_version_2(folder: Path) -> bool:
    return (folder / "cgroup.controllers").exists()


def _lines(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).splitlines() if file.exists() else []


def _words(file: Path) -> list[str]:
    return " ".join(_lines(file)).split()

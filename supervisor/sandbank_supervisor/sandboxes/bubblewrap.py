"""The `bubblewrap` provider: Linux namespaces around a file system that starts empty.

Beside each sandbox's record is its scratch folder, `ID.scratch`. That holds the sandbox's `/tmp`
and home folder, so that they take no memory, and a note on its control group.
"""

import asyncio
import contextlib
import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path

from ..disk import remove_tree
from ..errors import SupervisorError
from . import cgroups, control, python
from .errors import ProviderError, SandboxError, UnsupportedOption
from .host import HostProvider, HostSandbox, Plan
from .options import (
    MEGABYTE,
    PRIVATE,
    SYSTEM_PATH,
    WORKDIR,
    Options,
    Overlay,
    check_isolation,
    check_limits,
    source_and_target,
)
from .piped import FindCause
from .process import over_memory_limit
from .sandbox import Sandbox

HOME = PRIVATE / "home"
LAUNCHERS = PRIVATE / "bin"
SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "nix/store")
# Only these parts of /etc are shown. A sandbox that root starts could read the passwords and keys.
SETTINGS = (
    *("alternatives", "ld.so.cache", "localtime", "os-release", "passwd", "group", "mime.types"),
    *("nsswitch.conf", "hosts", "resolv.conf", "protocols", "services", "fonts", "python3*"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "java*"),
)
MAX_SOURCES = 1000
SHARED_MEMORY_MB = 256
"""The size of /dev/shm, unless half of the sandbox's `memory_mb` is more."""
SCRATCH = "scratch"
GROUP_NOTE = "cgroup.json"
ISOLATE = ("--unshare-all", "--die-with-parent", "--as-pid-1", "--cap-drop", "ALL")
REMEDY = (
    "It needs user namespaces: allow them (sysctl kernel.unprivileged_userns_clone=1, or an "
    "AppArmor profile for bwrap on Ubuntu 24.04 and later). A container must allow them too"
)

_UNMOUNTER = ThreadPoolExecutor(1, "unmount")
_UNMOUNT_DELAY = 5
"""Seconds. Unmounting an overlay flushes the whole disk, which would slow down the merge that
follows a sandbox's end. The overlays of all sandboxes that end meanwhile share one flush."""


class BubblewrapSandbox(HostSandbox):
    @cached_property
    def _limits(self) -> tuple[cgroups.ControlGroup, Mapping[str, float]]:
        return _read_limits(self.control_path.with_suffix(f".{SCRATCH}"))

    def watch_limits(self) -> FindCause:
        group, limits = self._limits
        if "memory_mb" not in limits:
            return super().watch_limits()
        kills_before = group.memory_kills()

        async def find_cause() -> str | None:
            has_killed = group.memory_kills() > kills_before
            return over_memory_limit(limits["memory_mb"]) if has_killed else None

        return find_cause


class BubblewrapProvider(HostProvider):
    name = "bubblewrap"
    isolation = "agents see only their folder, system programs and Python; no network unless asked"
    honours = HostProvider.honours | {"overlays", "resources", "user"}
    _sandbox_type = BubblewrapSandbox
    _has_swept = False

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(home)
        self._can_overlay: bool | None = None
        self._mounted: dict[str, tuple[int, Sequence[Overlay]]] = {}
        """For each sandbox with overlays, the file that keeps them mounted."""
        self._ended: list[str] = []
        """The destroyed sandboxes whose overlays are waiting to be unmounted."""
        self._unmounting: dict[Path, asyncio.Future[None]] = {}
        """Unmounts in progress, by `Overlay.changes`. Some kernels cannot mount a folder twice."""

    def validate(self, options: Options) -> None:
        super().validate(options)
        check_isolation(options, self._home, self.name)
        check_limits(options, self.name)
        for resource in options.resources or ():
            try:
                cgroups.parent_for(resource)
            except cgroups.Unavailable as error:
                problem = f"cannot limit {resource} in `resources`: {error}"
                raise UnsupportedOption(problem, self.name) from None
        self._user_arguments(options.user)
        for overlay in options.overlays:
            # bubblewrap would follow a link while it can still see the whole host.
            target = Path(os.path.realpath(options.workdir or "/nowhere"), overlay.target)
            is_inside = not os.path.isabs(overlay.target) and target.resolve() == target
            if not (is_inside and target.is_dir()):
                problem = (
                    f"an overlay needs a folder in `workdir`, and {overlay.target!r} is not one"
                )
                raise UnsupportedOption(problem, self.name)

    async def why_unusable(self) -> str | None:
        """Tries a real sandbox, since kernels and containers refuse in many ways."""
        if sys.platform != "linux":
            return "it runs only on Linux. List `local` too, if you can do without isolation"
        try:
            self._program()
            with tempfile.TemporaryDirectory() as workdir:
                await (await self.create(workdir=workdir)).destroy()
        except ProviderError as error:
            reason = error.reason
            return f"{reason.rstrip('.')}. {REMEDY}" if "bwrap:" in reason else reason
        return None

    async def _create(self, options: Options) -> Sandbox:
        """The first call frees the disk space and the control groups that killed processes left."""
        if not self._has_swept:
            self._has_swept = True
            for scratch in self._folder.glob(f"*.{SCRATCH}"):
                with contextlib.suppress(SandboxError, SupervisorError, OSError):
                    if await (await self.get(scratch.stem)).state() == "terminated":
                        await asyncio.to_thread(self._release, scratch.stem)
        wanted = {overlay.changes for overlay in options.overlays}
        if any(it.changes in wanted for id_ in self._ended for it in self._mounted[id_][1]):
            self._unmount_ended()
        for overlay in options.overlays:
            if unmounting := self._unmounting.get(overlay.changes):
                await asyncio.shield(unmounting)
        sandbox = await super()._create(options)
        if options.overlays:
            try:
                with await control.request(self._path(sandbox.id, "sock"), "mounts") as connection:
                    _, [namespace] = await control.receive_answer(connection)
            except BaseException:
                await asyncio.shield(sandbox.destroy())
                raise
            self._mounted[sandbox.id] = namespace, options.overlays
        return sandbox

    async def destroy(self, sandbox_id: str) -> None:
        try:
            await super().destroy(sandbox_id)
        finally:
            if sandbox_id in self._mounted and sandbox_id not in self._ended:
                if not self._ended:
                    asyncio.get_running_loop().call_later(_UNMOUNT_DELAY, self._unmount_ended)
                self._ended.append(sandbox_id)

    async def close(self) -> None:
        self._ended = list(self._mounted)
        self._unmount_ended()

    def _unmount_ended(self) -> None:
        while self._ended:
            namespace, overlays = self._mounted.pop(self._ended.pop())
            closing = asyncio.get_running_loop().run_in_executor(_UNMOUNTER, os.close, namespace)
            self._unmounting = {path: it for path, it in self._unmounting.items() if not it.done()}
            self._unmounting |= {overlay.changes: closing for overlay in overlays}

    async def can_overlay(self) -> bool:
        """Tries an overlay, which needs bubblewrap 0.10, Linux 5.11 and a suitable file system."""
        if self._can_overlay is None:
            self._can_overlay = await asyncio.to_thread(self._try_overlay)
        return self._can_overlay

    def _try_overlay(self) -> bool:
        scratch = Path(tempfile.mkdtemp(prefix="trial-", dir=self._private_folder()))
        try:
            (scratch / "source/folder").mkdir(parents=True)
            mount = _overlay(Overlay(scratch / "source", "", scratch), Path("/tmp"))
            # Replacing a folder needs extended attributes, which not every file system has.
            replace = ["/bin/sh", "-c", "rmdir /tmp/folder && mkdir /tmp/folder"]
            trial = [self._program(), *ISOLATE, "--ro-bind", "/", "/", *mount, *replace]
            return not subprocess.run(trial, capture_output=True).returncode
        finally:
            remove_tree(scratch)

    def _release(self, sandbox_id: str) -> None:
        if (scratch := self._path(sandbox_id, SCRATCH)).exists():
            group, _ = _read_limits(scratch)
            group.remove()
            remove_tree(scratch)

    def _launchers(self) -> Path:
        return LAUNCHERS

    def _environment(self, options: Options) -> dict[str, str]:
        folders = [LAUNCHERS, Path(sys.executable).parent, *_mounted_on_path(options), SYSTEM_PATH]
        return {"PATH": ":".join(map(str, folders)), "HOME": str(HOME), "LANG": "C.UTF-8"}

    def _program(self) -> str:
        if program := shutil.which("bwrap"):
            return program
        raise ProviderError(
            "bwrap is not installed. Install it: apt-get install bubblewrap (or dnf, or pacman)",
            self.name,
        )

    def _plan(self, sandbox_id: str, options: Options, workdir: Path) -> Plan:
        scratch, limits = self._path(sandbox_id, SCRATCH), options.resources or {}
        scratch.mkdir()
        words: list[str | Path] = [*_limit(sandbox_id, limits, scratch)] if limits else []
        program = self._program()
        words += [program, *ISOLATE, *self._user_arguments(options.user)]
        if options.network:
            words.append("--share-net")
        words += ["--proc", "/proc", *_devices(program, limits, scratch)]
        words += [*_on_disk(scratch, Path("/tmp")), *_on_disk(scratch, HOME)]
        words += ["--symlink", "../tmp", "/var/tmp", *self._programs_and_python]
        words += ["--ro-bind", python.launchers(self._folder), LAUNCHERS]
        mounts = map(source_and_target, options.mounts)
        for source, target in sorted(mounts, key=lambda pair: pair[1]):
            words += self._bind(source, target)
        words += self._bind(workdir, WORKDIR, "--bind")
        for overlay in options.overlays:
            words += _overlay(overlay, WORKDIR / overlay.target)
        wrapper = [*map(str, words), "--remount-ro", "/", "--"]
        return Plan(wrapper, "namespace", str(WORKDIR), bool(options.network))

    def _user_arguments(self, user: str | None) -> list[str]:
        """Only the ids inside change. On the host, the sandbox's files stay the supervisor's."""
        if user is None:
            return []
        try:
            entry = pwd.getpwnam(user)
        except (KeyError, ValueError):
            problem = f"`user` must be a user of this machine, such as nobody, and not {user!r}"
            raise UnsupportedOption(problem, self.name) from None
        return ["--unshare-user", "--uid", str(entry.pw_uid), "--gid", str(entry.pw_gid)]

    @cached_property
    def _programs_and_python(self) -> list[str | Path]:
        """The arguments that mount the system's programs and Python, at their paths on the host."""
        system = [path for name in SYSTEM if (path := Path("/", name)).exists()]
        settings = [path for name in SETTINGS for path in Path("/etc").glob(name) if path.exists()]
        sources = [
            path for path in python.sources() if not path.resolve().is_relative_to(self._home)
        ]
        if len(sources) > MAX_SOURCES:
            raise ProviderError(
                f"editable installs have over {MAX_SOURCES} modules outside packages, such as "
                f"{sources[len(sources) // 2]}. Install that project without -e",
                self.name,
            )
        installed = _outermost([*system, *settings, *python.installation()])
        shown = _outermost([*installed, *sources])
        words: list[str | Path] = []
        for path in shown:
            if path in system and path.is_symlink():
                words += ["--symlink", path.readlink(), path]
                continue
            words += self._bind(path.resolve(), path)
            if path not in installed:
                for file in _dotenv_files(path):
                    words += ["--ro-bind", os.devnull, file]
        for link in python.interpreter_links():
            if not any(link.is_relative_to(path) for path in shown):
                words += ["--symlink", link.resolve(), link]
        return words

    def _bind(self, source: Path, target: Path, how: str = "--ro-bind") -> list[str | Path]:
        """Show `source`, but never Sandbank's home: it has tokens, sockets and others' files."""
        words: list[str | Path] = [how, source, target]
        if self._home.is_relative_to(source):
            hidden = target / self._home.relative_to(source)
            words += ["--tmpfs", hidden, "--remount-ro", hidden]
        return words


def _limit(sandbox_id: str, limits: Mapping[str, float], scratch: Path) -> list[str]:
    """Make the sandbox's control group, and return the start of a command line that joins it."""
    group = cgroups.ControlGroup.named(f"sandbank-{sandbox_id}", limits)
    note = {"folders": group.folders, "limits": dict(limits)}
    (scratch / GROUP_NOTE).write_text(json.dumps(note))
    group.create(limits)
    return group.wrapper()


def _read_limits(scratch: Path) -> tuple[cgroups.ControlGroup, Mapping[str, float]]:
    """If the note is missing or was cut short, no group was made."""
    try:
        note = json.loads((scratch / GROUP_NOTE).read_bytes())
    except (FileNotFoundError, ValueError):
        return cgroups.ControlGroup({}), {}
    return cgroups.ControlGroup(note["folders"]), note["limits"]


def _on_disk(scratch: Path, target: Path) -> list[str | Path]:
    (scratch / target.name).mkdir()
    return ["--bind", scratch / target.name, target]


def _devices(program: str, limits: Mapping[str, float], scratch: Path) -> list[str | Path]:
    """/dev is in memory, so all of it is read-only except for a /dev/shm of limited size."""
    size = max(SHARED_MEMORY_MB, int(limits.get("memory_mb", 0)) // 2) * MEGABYTE
    shared = Path("/dev/shm")
    limited: list[str | Path] = ["--size", str(size), "--tmpfs", shared]
    mount = limited if _can_limit_tmpfs(program) else _on_disk(scratch, shared)
    return ["--dev", "/dev", *mount, "--remount-ro", "/dev"]


@cache
def _can_limit_tmpfs(program: str) -> bool:
    """`--size` needs bubblewrap 0.7, and Ubuntu 22.04 has 0.6."""
    return b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout


def _mounted_on_path(options: Options) -> Iterator[Path]:
    """The folders of the user's PATH that a mount shows, or of which it shows one program."""
    shown = [Path(mount.source).expanduser() for mount in options.mounts if not mount.target]
    for folder in map(Path, os.get_exec_path() if shown else ()):
        if folder.is_absolute() and any(
            folder.is_relative_to(path) or (path.parent == folder and path.is_file())
            for path in shown
        ):
            yield folder


def _overlay(overlay: Overlay, target: Path) -> list[str | Path]:
    upper, work = overlay.changes / "upper", overlay.changes / "work"
    for folder in (upper, work):
        folder.mkdir(exist_ok=True)
    return ["--overlay-src", overlay.source, "--overlay", upper, work, target]


def _outermost(paths: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(paths):
        if not (kept and path.is_relative_to(kept[-1])):
            kept.append(path)
    return kept


def _dotenv_files(package: Path) -> Iterator[Path]:
    for folder, _, names in os.walk(package):
        for name in names:
            if name.startswith(".env") and not (file := Path(folder, name)).is_symlink():
                yield file

"""Files that agents hand to each other and to the user, kept in the run's folder."""

import asyncio
import contextlib
import filecmp
import io
import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import IO

from sandbank_relay.home import flush

from .disk import write_durably
from .errors import SupervisorError
from .policy.rules import within
from .sandboxes import Sandbox
from .sandboxes.sandbox import MUST_EXIST, REFUSE_SPECIAL
from .waiting import uninterrupted

MAX_BYTES = 2 << 30
"""The limit for one artifact, and for all files that one agent's `artifacts` option selects."""
MAX_TOTAL_BYTES = 20 << 30
MAX_FILES = 100_000
MAX_NAME = 512
MAX_LISTING = 64 << 20

_READ = MUST_EXIST + REFUSE_SPECIAL + '[ -x "$1" ] && printf x || printf -- -; exec cat "$1"'
_WRITE = REFUSE_SPECIAL + (
    'mkdir -p "${1%/*}/" && cat > "$1.$$.part" && chmod MODE "$1.$$.part" && mv "$1.$$.part" "$1"'
)
_LIST = 'cd "$1" && exec find . -name .git -prune -o -type f -print0'
_PACK = 'cd "$1" && exec xargs -0 tar -chf -'


class Artifacts:
    """The artifacts of one run, by name. A name is a relative path, such as `dist/app.whl`."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "artifacts"
        self._owners = run_folder / "artifact-owners.json"
        """For each collected artifact that only one agent produced, the name of that agent."""
        self._changed = asyncio.Event()
        self._storing = asyncio.Lock()
        self._sizes: dict[Path, int] | None = None

    def names(self) -> list[str]:
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return sorted(path.relative_to(self.folder).as_posix() for path in files)

    async def put(self, sandbox: Sandbox, path: str, name: str) -> int:
        """Store the sandbox's file under `name`, replacing any earlier file. Returns its size."""
        target = self._path_of(name)
        with self._draft() as draft:
            is_executable: bool | None = None

            def write(chunk: bytes) -> None:
                nonlocal is_executable
                if is_executable is None:
                    is_executable, chunk = chunk.startswith(b"x"), chunk[1:]
                _write_within(draft, chunk, MAX_BYTES, f"the file {path!r}")

            await sandbox.run_on_path(_READ, path, sink=write)
            size = draft.tell()
            async with self._changing():
                await uninterrupted(asyncio.to_thread(self._store, draft, target, is_executable))
        return size

    async def get(self, sandbox: Sandbox, name: str, path: str, wait: float) -> int | None:
        """Write the artifact to `path` in the sandbox. Returns its size, or None after `wait`."""
        source = self._path_of(name)
        try:
            async with asyncio.timeout(wait):
                while not source.is_file():
                    await self._changed.wait()
        except TimeoutError:
            return None
        with source.open("rb") as file:
            status = os.fstat(file.fileno())
            mode = "755" if status.st_mode & 0o100 else "644"
            await sandbox.run_on_path(_WRITE.replace("MODE", mode), path, source=file)
        return status.st_size

    async def collect(self, sandbox: Sandbox, patterns: Sequence[str], agent: str) -> None:
        """Keep the files of the working folder that match, each under its own path.

        If another file already has that name, this one goes under the name of the `agent`.
        An agent that is restarted or resumed replaces the files that it left earlier.
        """
        listing = io.BytesIO()
        await sandbox.run_on_path(
            _LIST, ".", sink=lambda data: _write_within(listing, data, MAX_LISTING, "the file list")
        )
        paths = listing.getvalue().split(b"\0")
        if not (wanted := [p for p in paths if p and within(os.fsdecode(p), patterns, "/")]):
            return
        with self._draft() as packed:
            await sandbox.run_on_path(
                _PACK,
                ".",
                source=io.BytesIO(b"\0".join(wanted)),
                sink=lambda data: _write_within(
                    packed, data, MAX_BYTES, "the files in `artifacts`"
                ),
            )
            packed.seek(0)
            async with self._changing():
                await uninterrupted(asyncio.to_thread(self._unpack, packed, agent))

    def _unpack(self, packed: IO[bytes], agent: str) -> None:
        owners = json.loads(self._owners.read_bytes()) if self._owners.exists() else {}
        try:  # `xargs` may have run `tar` more than once.
            with tarfile.open(fileobj=packed, mode="r:", ignore_zeros=True) as archive:
                for member in archive:
                    if (member.isfile() or member.islnk()) and (
                        data := archive.extractfile(member)
                    ):
                        _check_size(member.size, MAX_BYTES, member.name)
                        with self._draft() as draft:
                            shutil.copyfileobj(data, draft)
                            draft.flush()
                            name = member.name.removeprefix("./")
                            target = self._path_of(name)
                            if not target.exists() or owners.get(name) == agent:
                                owners[name] = agent
                            elif filecmp.cmp(draft.name, target, False):
                                owners.pop(name, None)
                            else:
                                target = self.folder / agent / target.relative_to(self.folder)
                            self._store(draft, target, bool(member.mode & 0o100))
        except (tarfile.TarError, KeyError) as error:
            raise SupervisorError(f"the sandbox sent a damaged archive: {error}") from error
        finally:
            write_durably(self._owners, json.dumps(owners))

    def _store(self, draft: IO[bytes], target: Path, is_executable: bool | None) -> None:
        if self._sizes is None:
            self._sizes = {(p := self.folder / name): p.stat().st_size for name in self.names()}
        total = sum(self._sizes.values()) - self._sizes.get(target, 0) + draft.tell()
        _check_size(total, MAX_TOTAL_BYTES, "the run's artifacts together")
        if len(self._sizes) >= MAX_FILES and target not in self._sizes:
            raise SupervisorError(
                f"a run can have at most {MAX_FILES:,} artifacts: pack the files into an archive"
            )
        draft.flush()
        os.chmod(draft.name, 0o700 if is_executable else 0o600)
        flush(Path(draft.name))
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft.name, target)
        except (FileExistsError, IsADirectoryError, NotADirectoryError):
            name = target.relative_to(self.folder)
            raise SupervisorError(
                f"the artifact '{name}' clashes with another: a name cannot be both file and folder"
            ) from None
        flush(target.parent)
        self._sizes[target] = draft.tell()

    @contextlib.asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        async with self._storing:
            try:
                yield
            finally:
                self._changed.set()
                self._changed = asyncio.Event()

    @contextlib.contextmanager
    def _draft(self) -> Iterator[IO[bytes]]:
        """A temporary file on the artifacts' disk, which is removed unless it has been stored."""
        with tempfile.NamedTemporaryFile(dir=self.folder.parent, delete=False) as draft:
            try:
                yield draft
            finally:
                Path(draft.name).unlink(missing_ok=True)

    def _path_of(self, name: str) -> Path:
        """Refuse a name that leads out of the folder, or into `.git` when the user fetches it."""
        parts = name.split("/")
        if (
            len(name) > MAX_NAME
            or "\0" in name
            or {"", ".", "..", ".git"} & {*map(str.lower, parts)}
        ):
            raise SupervisorError(
                f"{name[:100]!r} cannot be an artifact's name: use a relative path of at most "
                f"{MAX_NAME} characters, without '.', '..' or '.git' in it"
            )
        return self.folder.joinpath(*parts)


def _write_within(file: IO[bytes], data: bytes, limit: int, what: str) -> None:
    _check_size(file.tell() + len(data), limit, what)
    file.write(data)


def _check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise SupervisorError(f"{what} cannot be larger than {limit / (1 << 30):g} GiB")

"""Running `[prepare]` once, and deciding what is installed in each working folder."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sandbank_agent import SandbankError

from ..agents.runner import run_shell
from ..disk import remove_tree
from ..errors import PrepareFailed, SessionEnded, listed
from ..events import PrepareEnded, PrepareStarted, Report
from ..log import Log
from ..policy import Approval, Person
from ..prepare import cache, copying
from ..prepare.cache import Cache, Prepared, Record
from ..prepare.installation import (
    MAX_LISTING,
    NEVER_INSTALLED,
    Installation,
    Parent,
    TooLarge,
    key_files_in,
    list_files,
    pack,
)
from ..redaction import Redactor
from ..runs import LOG
from ..sandboxes import Choice, Options, Sandbox, SandboxError
from ..sandboxes.gateway import Refusal
from ..specs.agent import as_mount, environment_of
from ..specs.prepare import PrepareSpec
from ..state import AgentState, StateFile
from ..waiting import cancel_and_wait, uninterrupted
from ..workspace import WorkspaceError, limits
from ..workspace.store.objects import Entry
from ..workspace.store.trees import diff, files_of, find, is_folder, with_entries
from ..workspace.sync.nofollow import open_folder
from ..workspace.team.results import patch_between, redacted_changes
from ..workspace.team.work import TeamWork, matching
from .folder import WorkingFolder
from .link import Link

FROM_THE_AGENT = ("image", "resources", "region", "user")
"""The options of an agent's sandbox that the command's sandbox has too."""
OVERLAY_FROM = 100
"""A folder with this many entries is mounted. A smaller folder is quicker to copy."""
MAX_OVERLAYS = 64
PATHS_SHOWN = 10

logger = logging.getLogger("sandbank.supervisor")


class Files(NamedTuple):
    """One snapshot of a team's files."""

    work: TeamWork
    tree: Entry

    def among(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if find(self.work.store, self.tree, path)]


class Dependencies:
    """Runs a session's `[prepare]` command, and plans each working folder's installation.

    The command may have a network that the agents lack, so it sees only the user's own files.
    For a check, it also sees the agents' versions of its `inputs`: see `for_check`.
    """

    def __init__(
        self,
        spec: PrepareSpec | None,
        home: Path,
        run_folder: Path,
        redactor: Redactor,
        link: Link,
    ) -> None:
        self._spec, self._run_folder = spec, run_folder
        self._redactor, self._link = redactor, link
        self._cache = Cache(home)
        self._inputs: dict[Entry, dict[str, Entry]] = {}
        self._builds: dict[str, asyncio.Task[Prepared]] = {}
        self._is_closed = False

    @property
    def has_command(self) -> bool:
        return self._spec is not None

    async def prepare(self, work: TeamWork | None, choice: Choice) -> Prepared | None:
        """The command's result for these files and this provider, from the cache if possible.

        Raises PrepareFailed. Cancelling leaves the command running for other callers.
        """
        if not (spec := self._spec):
            return None
        if not work:
            return await self._result(spec, None, choice)
        given, original = Files(work, work.given), await asyncio.to_thread(work.original)
        prepared = await self._result(spec, Files(work, original), choice)
        _refuse_to_replace(given, prepared)
        await work.note_prepared(prepared.record.paths, spec.inputs)
        return prepared

    async def _result(self, spec: PrepareSpec, files: Files | None, choice: Choice) -> Prepared:
        choice = _for_the_command(spec, choice)
        key = await self._key(spec, files, choice)
        while True:
            if self._is_closed:
                raise SessionEnded("the session closed while its dependencies were being prepared")
            if key not in self._builds:
                self._builds[key] = asyncio.create_task(self._provide(spec, key, files, choice))
            await asyncio.wait([build := self._builds[key]])
            if build.cancelled():
                continue
            if build.exception():
                self._builds.pop(key, None)  # The next spawn may try again.
            prepared = build.result()
            # If the user now has a file that the command once made, their file must win.
            if not (files and (taken := files.among(prepared.record.paths))):
                return prepared
            key = _digest(key, taken)

    async def for_folder(
        self, file: StateFile, folder: WorkingFolder, choice: Choice, log: Log
    ) -> Installation:
        """The installation for a top-level agent. After a restart, it keeps the same result."""
        kept = file.state.prepared and await self._cache.find(file.state.prepared)
        if kept and kept.record.provider == choice.provider.name:
            prepared: Prepared | None = kept
        else:
            prepared = await self.prepare(folder.work, choice)
        return _installation(file, folder, choice, prepared, None, log)

    async def for_check(
        self, file: StateFile, folder: WorkingFolder, choice: Choice, log: Log, person: Person
    ) -> Installation:
        """The installation for a check of the merged work, with the dependencies that it declares.

        If the agents have changed an input, the command runs again on the user's own files and
        the changed inputs. An input such as `setup.py` is code, so the `person` must first
        approve those changes if the command has anything that the check's own sandbox lacks.
        """
        spec, work = self._spec, folder.work
        if not (spec and work and work.has_begun):
            return await self.for_folder(file, folder, choice, log)
        merged = Files(work, folder.files.last_tree)
        if not (changed := await asyncio.to_thread(work.changed_inputs, merged.tree)):
            return await self.for_folder(file, folder, choice, log)
        inputs = {path: find(work.store, merged.tree, path) for path in changed}
        original = await asyncio.to_thread(work.original)
        files = Files(work, await asyncio.to_thread(with_entries, work.store, original, inputs))
        if privileges := _privileges(spec, choice):
            arguments = {"command": spec.command, "changed inputs": changed, **privileges}
            patch = await asyncio.to_thread(self._changes, original, files)
            approval = Approval(file.state.name, "prepare", arguments, diff=patch)
            if objection := await person.objection(approval):
                raise PrepareFailed(_not_approved(spec, changed, objection))
        prepared = await self._result(spec, files, choice)
        _refuse_to_replace(merged, prepared)
        await work.note_checked(files.tree)
        # The rules are the team's, and the other agents do not get these files.
        folder.files.rules = replace(folder.files.rules, hidden={*folder.files.rules.hidden})
        return _installation(file, folder, choice, prepared, None, log)

    def _changes(self, original: Entry, files: Files) -> str:
        """How `files` differ from the `original` ones, for a person. This blocks."""
        old, new = redacted_changes(files.work, original, files.tree, self._redactor)
        return patch_between(files.work, old, new).decode(errors="replace")

    async def for_task(
        self,
        file: StateFile,
        folder: WorkingFolder,
        choice: Choice,
        log: Log,
        parents: Installation | None,
        parents_sandbox: Sandbox | None,
    ) -> Installation:
        """The installation for a Task. It inherits only with its parent's provider and image."""
        if not parents:
            return _installation(file, folder, choice, None, None, log)
        ours, theirs = ((it.provider, it.options.get("image")) for it in (choice, parents.choice))
        if ours != theirs or file.state.prepared:  # A resumed Task keeps what it has.
            return await self.for_folder(file, folder, choice, log)
        parent = None
        if parents_sandbox:
            parent = Parent(parents, parents_sandbox, lambda: folder.left_out)
        return _installation(file, folder, choice, parents.prepared, parent, log)

    async def stop(self) -> None:
        """End the commands that still run. Their callers get SessionEnded."""
        self._is_closed = True
        await cancel_and_wait(*self._builds.values())

    def close(self) -> None:
        """Allow pruning again, once no sandbox is left."""
        self._cache.close()

    async def _emit(self, report: Report) -> None:
        try:
            await self._link.emit(report.type, report.as_data())
        except SandbankError as error:
            logger.warning("An activity of prepare was not recorded: %s", error)

    async def _key(self, spec: PrepareSpec, files: Files | None, choice: Choice) -> str:
        source = None
        if files:
            if files.tree not in self._inputs:
                self._inputs[files.tree] = await asyncio.to_thread(_inputs, spec.inputs, *files)
            record = files.work.record
            source = record.source, record.workspace, self._inputs[files.tree]
        options = Options(**choice.options)
        return _digest(
            cache.FORMAT,
            source,
            [spec.command, dict(spec.env), [repr(mount) for mount in options.mounts]],
            [choice.provider.name, options.user, await choice.provider.fingerprint(options)],
        )

    async def _provide(
        self, spec: PrepareSpec, key: str, files: Files | None, choice: Choice
    ) -> Prepared:
        prepared = await self._cache.find(key)
        if not prepared:
            async with self._cache.turn_to_build(key) as entry:
                if not (prepared := await self._cache.find(key)):
                    return await self._build(spec, entry, files, choice)
        await self._emit(
            PrepareEnded(choice.provider.name, [*prepared.record.paths[:PATHS_SHOWN]], True)
        )
        return prepared

    async def _build(
        self, spec: PrepareSpec, entry: Path, files: Files | None, choice: Choice
    ) -> Prepared:
        places = (self._run_folder / "prepare" / str(number) for number in itertools.count(1))
        directory = next(place for place in places if not place.exists())
        directory.mkdir(parents=True)
        # Without root, a file in an overlay can be changed only if it has the user's own group.
        os.chown(directory, -1, os.getegid())
        self._redactor.add_environment(choice.options["env"])
        with contextlib.closing(Log(directory / LOG, self._redactor)) as log:
            await self._emit(PrepareStarted(choice.provider.name, str(directory / LOG)))
            work, given = files or (None, None)
            folder = WorkingFolder(StateFile(directory, AgentState("prepare")), log, work)
            try:
                await asyncio.to_thread(cache.clear, entry)
                record = await _run(spec, folder, given, choice, entry, log)
            except TooLarge:
                raise PrepareFailed(
                    "prepare made more files than Sandbank can copy. The limits are "
                    f"{limits.MAX_BYTES >> 30} GiB after compression, and {MAX_LISTING >> 20} MiB "
                    "of file names. Put the largest dependencies into the sandbox's image"
                ) from None
            except (SandboxError, WorkspaceError, OSError) as error:
                raise PrepareFailed(f"prepare could not be run: {error}") from error
            finally:
                await uninterrupted(asyncio.to_thread(remove_tree, folder.files.path))
        prepared = await uninterrupted(asyncio.to_thread(cache.complete, entry, record))
        await self._emit(PrepareEnded(choice.provider.name, [*record.paths[:PATHS_SHOWN]], False))
        return prepared


def _installation(
    file: StateFile,
    folder: WorkingFolder,
    choice: Choice,
    prepared: Prepared | None,
    parent: Parent | None,
    log: Log,
) -> Installation:
    folder.files.rules.hidden.update(prepared.record.paths if prepared else ())
    return Installation(file, folder.files.path, choice, prepared, parent, log.note)


def _for_the_command(spec: PrepareSpec, agents: Choice) -> Choice:
    """The agent's provider and image, with none of its variables, mounts or network."""
    options: dict[str, Any] = {name: agents.options.get(name) for name in FROM_THE_AGENT}
    options["env"] = environment_of(spec)
    options["mounts"] = [as_mount(mount) for mount in spec.mounts]
    options["network"] = spec.network
    try:
        agents.provider.validate(Options(**options))
    except SandboxError as error:
        raise PrepareFailed(f"prepare must run on its agents' provider, but {error}") from None
    return replace(agents, options=options)


def _refuse_to_replace(files: Files, prepared: Prepared) -> None:
    """The command did not see the agents' files, so it may have made one of their paths."""
    if taken := files.among(prepared.record.paths):
        raise PrepareFailed(
            f"prepare makes {listed([*map(repr, taken)])}, which agents have made too. "
            "Apply their work to your folder, and run again"
        )


def _privileges(spec: PrepareSpec, check: Choice) -> dict[str, object]:
    """What the command's sandbox has, and that of a `check` lacks. Variables are only named."""
    ours, theirs = (Options(**it.options) for it in (_for_the_command(spec, check), check))
    # Without `network`, the command gets the provider's default, which in a cloud is everything.
    has_network = theirs.network not in (None, True) if ours.network is None else ours.network
    found = {
        "network": check.provider.isolates and has_network,
        "variables": [name for name, value in ours.env.items() if theirs.env.get(name) != value],
        "mounts": [str(mount.source) for mount in ours.mounts if mount not in theirs.mounts],
    }
    return {name: value for name, value in found.items() if value}


def _not_approved(spec: PrepareSpec, changed: Sequence[str], objection: str) -> str:
    lines = [
        f"the agents changed inputs of [prepare]: {listed([*map(repr, changed)])}",
        "Installing from those files can run the agents' code with the network, variables and "
        f"mounts of [prepare], so {objection}",
    ]
    if "**" in spec.inputs:
        lines.append("Every file counts as an input, unless you list the real ones under `inputs`.")
    return "\n".join(lines)


def _inputs(patterns: Sequence[str], work: TeamWork, given: Entry) -> dict[str, Entry]:
    """The files that `inputs` names. Each entry has a hash of the file's content."""
    files = dict(files_of(work.store, work.files(given))) if patterns else {}
    found: dict[str, Entry] = {}
    for pattern in patterns:
        matches = matching(pattern, files)
        if files and not matches:
            logger.warning(
                "The input %r of prepare matches no file that the agents get, so the command will "
                "not run again when that file changes. Check the pattern, and your .gitignore",
                pattern,
            )
        found |= {path: files[path] for path in matches}
    return found


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


@contextlib.asynccontextmanager
async def _sandbox_around(
    folder: WorkingFolder, tree: Entry | None, choice: Choice, log: Log
) -> AsyncIterator[Sandbox]:
    """Fill the folder with `tree`, and give it a sandbox of its own."""
    provider = choice.provider
    folder.files.path.mkdir(parents=True)
    if folder.work:
        await folder.work.fill(folder.files, tree=tree)
    options = folder.sandbox_options(provider, dict(choice.options))
    sandbox = await provider.create(**options)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(lambda: uninterrupted(sandbox.destroy()))
        await stack.enter_async_context(folder.used_by(provider))
        if await sandbox.send_files(folder.files, {}, log.note):
            stack.push_async_callback(lambda: uninterrupted(sandbox.fetch_files(folder.files)))
        yield sandbox


async def _run(
    spec: PrepareSpec,
    folder: WorkingFolder,
    given: Entry | None,
    choice: Choice,
    entry: Path,
    log: Log,
) -> Record:
    """Run the command, and put what it made into the cache's `entry`."""
    work, root = folder.work, folder.files.path
    is_remote = not choice.provider.shares_files
    async with _sandbox_around(folder, given, choice, log) as sandbox:
        before = await list_files(sandbox)
        await _run_command(spec, sandbox, log, root.with_name(LOG))
        after = await list_files(sandbox)
        paths = sorted(path for path in after - before if _is_result(path, before))
        # The rules are the team's, and must not change before the result is known to be usable.
        rules = folder.files.rules
        folder.files.rules = replace(rules, hidden={*rules.hidden, *paths})
        key_files = await asyncio.to_thread(key_files_in, after, paths)
        for name, packed in ((cache.ARCHIVE, paths), (cache.KEY_ARCHIVE, key_files)):
            if is_remote and packed:
                with open(entry / name, "wb") as archive:
                    await pack(sandbox, packed, archive)
    if work and given:
        await _warn_of_edits(work, given, folder)
    large = [] if is_remote else await asyncio.to_thread(_keep, root, paths, entry / cache.FILES)
    virtualenvs = [path for path in paths if "/" not in path and f"{path}/pyvenv.cfg" in after]
    return Record(
        format=cache.FORMAT,
        source=work.record.source if work else None,
        provider=choice.provider.name,
        workdir=sandbox.workdir,
        paths=tuple(paths),
        large_folders=tuple(large),
        key_files=tuple(key_files),
        virtualenv=min(virtualenvs, key=lambda name: (name != ".venv", name), default=None),
        size=await asyncio.to_thread(cache.stored_size, entry),
    )


async def _run_command(spec: PrepareSpec, sandbox: Sandbox, log: Log, log_path: Path) -> None:
    refusals: dict[str, None] = {}

    async def note(refusal: Refusal) -> None:
        if len(refusals) < 5:
            refusals[f"The sandbox's gateway refused a request: {refusal.reason}"] = None

    sandbox.on_refusal(note)
    try:
        async with asyncio.timeout(spec.timeout):
            status = await run_shell(sandbox, spec.command, {}, log)
    except TimeoutError:
        cause = f"prepare timed out after {spec.timeout:g} s"
    else:
        if status.ok:
            return
        cause = f"prepare failed with {status}"
    lines = [cause, log.tail(), *refusals]
    if spec.network is None and not sandbox.has_network:
        lines.append(
            "The command had no network. If it downloads packages, set `network` in [prepare]."
        )
    raise PrepareFailed("\n".join(filter(None, [*lines, f"All of its output is in {log_path}"])))


def _is_result(path: str, before: set[str]) -> bool:
    """Whether a new path is the outermost of what the command made there."""
    folder, _, name = path.rpartition("/")
    is_outermost = folder in before if folder else not path.startswith("/")
    return is_outermost and name not in ("", ".", "..", *NEVER_INSTALLED)


def _keep(root: Path, paths: Sequence[str], kept: Path) -> list[str]:
    """Move these paths into `kept`, and return the large folders among them."""
    kept.mkdir()
    for path in paths:
        *parents, name = path.split("/")
        (kept / path).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError), open_folder(root, *parents) as folder:
            os.rename(name, kept / path, src_dir_fd=folder)
    entries = {path: copying.measure(kept, [path]).entries for path in paths}
    largest = sorted(paths, key=lambda path: -entries[path])[:MAX_OVERLAYS]
    return [path for path in largest if entries[path] >= OVERLAY_FROM]


async def _warn_of_edits(work: TeamWork, given: Entry, folder: WorkingFolder) -> None:
    snapshot = await folder.files.snapshot(work.store, [given])
    changes = diff(work.store, work.files(given), work.files(snapshot.tree))
    if edited := [path for path, old, _ in changes if old and not is_folder(old)]:
        logger.warning(
            "prepare changed these files of yours, but the agents get the originals: %s",
            ", ".join(map(repr, edited[:10])),
        )

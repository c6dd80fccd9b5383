"""The user's own folder: what git knows about it, and bringing work back into it.

Git is asked with the user's settings, and only ever reads. The folder must never be an agent's.
"""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...disk import read_regular_file
from ...errors import listed
from .. import limits
from ..errors import WriteConflict
from ..store import git
from ..store.git import Git
from ..store.objects import FOLDER, LINK, Entry, Store
from ..store.trees import Change, diff, is_under, parents
from .commits import GitEntry
from .folder import Folder
from .forks import Merged
from .ignore import Rules, exact_pattern, is_ignored_gitignore, is_key_file
from .merge import Conflict, merge
from .repositories import bare_repository_settings, is_head, protect_repositories, repository_of
from .snapshot import LeftOut, Snapshot


@dataclass(frozen=True)
class Repository:
    """The repository that a folder of the user's lies in."""

    top: Path
    prefix: str
    """The folder's path from the top, such as "services/api/". It is empty at the top."""
    data: Path
    """The `.git` that all of its worktrees share."""
    refusal: str | None = None
    """Why git will not open the repository, for example because another user owns it."""
    ignores_folder: bool = False


def find_repository(folder: Path) -> Repository | None:
    """The repository around `folder`. An ignored folder with no tracked files counts as outside."""
    top = next((path for path in (folder, *folder.parents) if os.path.lexists(path / ".git")), None)
    if not top or not git.is_installed():
        return None
    prefix = "" if top == folder else f"{folder.relative_to(top)}/"
    run = Git.of_user(folder)
    answer = run.run("rev-parse", "--git-common-dir", "--show-prefix")
    if answer.returncode:
        said = " ".join(answer.stderr.decode(errors="replace").split()).removeprefix("fatal: ")
        if said.startswith("not a git repository"):
            return None
        return Repository(top, prefix, top / ".git", said)
    data, _, shown_prefix = os.fsdecode(answer.stdout).removesuffix("\n").partition("\n")
    if shown_prefix.casefold() != prefix.casefold():  # Git has passed over a damaged `.git`.
        return None
    question = ["check-ignore", "--quiet", "--no-index", f"./{prefix.removesuffix('/')}"]
    is_ignored = bool(prefix) and Git.of_user(top).run(*question).returncode == 0
    if is_ignored and not run("ls-files"):
        return None
    return Repository(top, shown_prefix, (folder / data).resolve(), ignores_folder=is_ignored)


def untracked(folder: Path, paths: Collection[str]) -> set[str]:
    """Those of `paths` that no repository around `folder` tracks."""
    if not (paths and (repository := find_repository(folder)) and not repository.refusal):
        return {*paths}
    return {*paths} - {*Git.of_user(folder).fields("ls-files", "-z")}


def committed_files(git: Git, commit: str) -> dict[str, GitEntry]:
    rows = (row.partition("\t") for row in git.fields("ls-tree", "-r", "-z", commit))
    return {path: GitEntry(*details.split()[::2]) for details, _, path in rows}


def uncommitted(
    git: Git, store: Store, files: Mapping[str, Entry], committed: Mapping[str, GitEntry]
) -> set[str]:
    """Those of the `files` in git's folder whose content is not the `committed` one."""
    known = files.keys() & committed.keys()
    plain = [path for path in known if files[path].mode != LINK]
    ids = dict(zip(plain, git.hash_files(git.folder / path for path in plain), strict=True))
    for link in known - ids.keys():  # Given its path, git would follow a link.
        ids[link] = git.text("hash-object", "--stdin", input=store.content(files[link].id))
    return files.keys() - {path for path in known if ids[path] == committed[path].id}


def protect_uncommitted(store: Store, folder: Path, changes: Iterable[Change]) -> None:
    """Raise WriteConflict if a change deletes a file that git could not bring back. This blocks.

    Outside a repository no file is committed, so only key files are protected there.
    """
    by_repository = defaultdict[str, dict[str, Entry]](dict)
    for path, old, new in changes:
        if old and old.mode != FOLDER and not new and not repository_of(path):
            nested = (f"{at}/" for at in parents(path) if os.path.lexists(folder / at / ".git"))
            prefix = max(nested, default="")
            by_repository[prefix][path.removeprefix(prefix)] = old
    lost: list[str] = []
    for prefix, files in by_repository.items():
        paths: Iterable[str] = filter(is_key_file, files)
        if (repository := find_repository(folder / prefix)) and repository.refusal:
            paths = files  # Git will not say which of them are committed.
        elif repository:
            git = Git.of_user(folder / prefix)
            commit = git.text("rev-parse", "--quiet", "--verify", "HEAD^{commit}")
            committed = committed_files(git, commit) if commit else {}
            paths = uncommitted(git, store, files, committed)
        lost += [prefix + path for path in paths]
    if lost:
        raise WriteConflict(
            "Nothing was changed, because the work deletes or moves files that you have not "
            f"committed: {listed([*map(repr, sorted(lost))], 20)}\n"
            "Commit them first, or pass --force to delete them."
        )


class UserFolder(Folder):
    """The user's folder. At each snapshot, their repository decides which files travel.

    The paths in `include` travel even if they are ignored or key files. Sandbank's `home` never
    travels, and the history of a nested repository travels only if `shares_history` says so.
    """

    follows_rules_only = True

    def __init__(
        self,
        path: Path,
        *,
        home: Path | None = None,
        include: Collection[str] = (),
        shares_history: Callable[[str], bool] = lambda prefix: True,
    ) -> None:
        super().__init__(path.resolve())
        self.repository: Repository | None = None
        self.nested: set[str] = set()
        """The paths of the submodules and other repositories in it."""
        self.included: set[str] = set()
        """The files that travel only because of `include`."""
        self._home, self._include = home and home.resolve(), include
        self._shares_history = shares_history
        self._personal = Path(os.path.realpath(os.path.expanduser("~")))

    def rules_for_agents(self, left_out: Iterable[LeftOut]) -> Rules:
        """The rules for an agent's copy, which needs few `tracked` paths: it knows what it got."""
        excludes = dict(self.rules.excludes)
        excludes[""] = excludes.get("", "") + "".join(map(exact_pattern, sorted(self.included)))
        heads = set(filter(is_head, self.rules.tracked))
        gitignores = {
            item.path.removesuffix(".gitignore"): "\n".join(_lines_of(self.path / item.path))
            for item in filter(is_ignored_gitignore, left_out)
        }
        return replace(
            self.rules, excludes=excludes, tracked=heads, hidden=set(), gitignores=gitignores
        )

    def _entering(self, prefix: str, folder: int) -> None:
        rules, path = self.rules, self.path / prefix
        if not prefix:
            self._start_rules()
        elif not repository_of(prefix) and os.path.lexists(path / ".git"):
            if repository := find_repository(path):
                self.nested.add(prefix.removesuffix("/"))
                self._add_repository(prefix, repository)
            if (path / ".git").is_dir() and not self._shares_history(prefix):
                rules.hidden.add(f"{prefix}.git")
        if path == self._personal:  # Such as .ssh, .netrc and .config.
            rules.hidden.update(prefix + name for name in os.listdir(folder) if name[0] == ".")

    def _start_rules(self) -> None:
        rules = self.rules
        for collection in (rules.excludes, rules.tracked, rules.hidden, self.nested):
            collection.clear()
        self.repository = find_repository(self.path)
        if self.repository:
            self._add_repository("", self.repository)
        if self._home and self._home.is_relative_to(self.path):
            rules.hidden.add(str(self._home.relative_to(self.path)))
        named = (self.path / name for name in self._include)
        found = {str(file.relative_to(self.path)) for path in named for file in _files_at(path)}
        self.included = found - rules.tracked
        rules.tracked.update(found, *map(parents, found))

    def _add_repository(self, prefix: str, repository: Repository) -> None:
        run = Git.of_user(self.path / prefix)
        settings = run.settings(r"^core\.(excludesfile|ignorecase)$")
        config = Path(os.environ.get("XDG_CONFIG_HOME") or self._personal / ".config")
        personal = os.path.expanduser(settings.get("core.excludesfile", config / "git/ignore"))
        # A later pattern overrides an earlier one, so the weakest file comes first.
        sources = [(repository.top / personal, ""), (repository.data / "info/exclude", "")]
        above = ["", *(f"{path}/" for path in parents(repository.prefix))][:-1]
        sources += [(repository.top / folder / ".gitignore", folder) for folder in above]
        self.rules.excludes[prefix] = "".join(
            f"{pattern}\n"
            for file, folder in sources
            for line in _lines_of(file)
            for pattern in _seen_from(repository.prefix.removeprefix(folder), line)
        )
        if not prefix:
            self.rules.ignores_all = repository.ignores_folder
            self.rules.ignore_case = settings.get("core.ignorecase", "").lower() == "true"
        if not repository.refusal:
            tracked = {prefix + path for path in run.fields("ls-files", "-z")}
            self.rules.tracked.update(tracked, *map(parents, tracked))


def _files_at(path: Path) -> Iterator[Path]:
    if path.is_dir() and not path.is_symlink():
        yield from (file for file in path.rglob("*") if file.is_symlink() or not file.is_dir())
    elif os.path.lexists(path):
        yield path


def _lines_of(file: Path) -> list[str]:
    try:
        content = read_regular_file(file, limits.MAX_IGNORE_BYTES + 1)
    except OSError:
        return []  # Git skips such a file too.
    limits.check_ignore_file(file, len(content))
    lines = re.split(r"\r?\n", content.decode("utf-8-sig", "surrogateescape"))
    return [line for line in lines if line.strip() and not line.startswith("#")]


def _seen_from(subfolder: str, pattern: str) -> list[str]:
    """The patterns that mean in `subfolder` what `pattern` means in the folder above it."""
    sign, body = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    if not subfolder or "/" not in body.rstrip(" ").removesuffix("/"):
        return [pattern]  # It matches at any depth.
    rests = {body.removeprefix("/")}
    for name in subfolder.removesuffix("/").split("/"):
        rests = {rest for earlier in rests for rest in _after_folder(name, earlier)}
    return [f"{sign}/{rest}" for rest in sorted(rests) if rest.strip(" ")]


def _after_folder(name: str, pattern: str) -> Iterator[str]:
    """What is left of an anchored pattern once it has matched the folder `name`."""
    first, _, rest = pattern.partition("/")
    if re.fullmatch(r"\*\*+ *", first):
        yield pattern
        if rest:
            yield from _after_folder(name, rest)
    elif fnmatch.fnmatchcase(name, re.sub(r"\\(.)", r"[\1]", first.replace("[^", "[!"))):
        yield rest


@dataclass(frozen=True)
class Application:
    """The changes that would merge some work into the user's folder."""

    changes: Sequence[Change]
    spared: tuple[LeftOut, ...]

    @property
    def merged(self) -> Merged:
        return Merged.of((change.path for change in self.changes), (), self.spared)

    async def write(self, store: Store, folder: Folder) -> None:
        """Make all of the changes. If the user saves one of those files meanwhile, make none."""
        if refused := await folder.apply(store, self.changes):
            done = [change for change in reversed(self.changes) if change not in refused]
            await folder.apply(store, [Change(path, new, old) for path, old, new in done])
            raise refusal([Conflict(change.path, "blocked", "fail") for change in refused])


def plan_application(store: Store, base: Entry, ours: Snapshot, theirs: Entry) -> Application:
    """Plan to merge `theirs` into the user's folder `ours`. Blocks, and may raise WriteConflict."""
    merged, conflicts = merge(
        store, base, ours.tree, theirs, "fail", label="the agents", keeps_branches=True
    )
    unseen = {item.path for item in ours.left_out}
    changes, spared = protect_repositories([*diff(store, ours.tree, merged)], unseen)
    around_unseen = {parent for path in unseen for parent in parents(path)}
    settings = bare_repository_settings(unseen)
    conflicts += [
        Conflict(path, "blocked", "fail")
        for path, _, new in changes
        if path in unseen
        or is_under(path, unseen)
        or (new and not settings.isdisjoint([path.lower(), *parents(path.lower())]))
        or (path in around_unseen and new and new.mode != FOLDER)
    ]
    if conflicts:
        raise refusal([replace(conflict, resolution="fail") for conflict in conflicts])
    return Application(changes, spared)


def refusal(
    conflicts: Sequence[Conflict],
    cause: str = "the work conflicts with your edits, or some files cannot be written",
) -> WriteConflict:
    return WriteConflict(
        f"Nothing was changed, because {cause}.\n"
        f"{Merged.of((), conflicts, ()).summary()}\n"
        "Undo your edits to these files, or get the work with `sandbank branch` or "
        "`sandbank workspace export` and merge it yourself."
    )

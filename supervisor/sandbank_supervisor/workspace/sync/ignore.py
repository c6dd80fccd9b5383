"""The one rule for which files travel: git's ignore rules, plus a list of key files.

The rule is the same for the user's folder, an agent's folder and a remote sandbox. Git decides
what is ignored, but never looks at a folder that an agent can write. It is asked about a scratch
folder that holds nothing but copies of the `.gitignore` files.
"""

import contextlib
import os
import re
import select
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from pathspec import GitIgnoreSpec

from .. import limits
from ..errors import WorkspaceError
from ..store import git
from ..store.objects import FOLDER
from .repositories import SharedHistory, index_paths, is_history, repository_of
from .snapshot import LeftOut, Reason

_ENV_TEMPLATES = (".example", ".sample", ".template")
_KEY_FOLDERS = {".aws", ".gnupg", ".ssh"}
_KEY_FILE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519|xmss)([_-][\w-]*)?|ssh_host_\w+_key"
    r"|\.(envrc|git-credentials|netrc|npmrc|pgpass|pypirc)|_netrc"
    r"|.+(?<!example)(?<!sample)(?<!template)\.env"
)
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


@dataclass
class Rules:
    """What the `.gitignore` files in a folder do not say. Paths are relative to the folder."""

    excludes: dict[str, str] = field(default_factory=dict)
    """Ignore patterns from elsewhere, such as `.git/info/exclude`. The key is "" for the folder
    itself, and "lib/" for a repository at `lib`, inside which the outer patterns do not apply."""
    tracked: set[str] = field(default_factory=set)
    """The paths that travel even if they are ignored or key files, and their parent folders."""
    hidden: set[str] = field(default_factory=set)
    """The paths that never travel."""
    gitignores: dict[str, str] = field(default_factory=dict)
    """By folder, the user's `.gitignore` files that are ignored themselves, and so stay behind."""
    ignores_all: bool = False
    """Whether the user's repository ignores the whole folder, though it tracks files in it."""
    ignore_case: bool = False
    history: SharedHistory | None = None
    """Set if Sandbank made the `.git` at the top. Otherwise that `.git` does not travel."""


def withheld(name: str) -> Literal["secret", "repository"] | None:
    """The reason why a file of this name never travels, even if git tracks it.

    `.git` may hold credentials on the way in, and hooks that the host would run on the way out.
    """
    name = name.lower()
    if name == ".env" or (name.startswith(".env.") and not name.endswith(_ENV_TEMPLATES)):
        return "secret"
    return "repository" if name == ".git" else None


def why_withheld(path: str, mode: str | None, rules: Rules) -> Reason | None:
    """Like `withheld`, except that the history in a `.git` travels."""
    if not (repository := repository_of(path)):
        return withheld(path.rpartition("/")[2])
    may_travel = repository != ".git" or rules.history
    return None if may_travel and is_history(path.removeprefix(repository), mode) else "repository"


def is_key_file(path: str, is_folder: bool = False) -> bool:
    """Whether a file of this name usually holds a key or a password."""
    *folders, name = path.lower().split("/")
    if "secret" in map(withheld, [*folders, name]) or not _KEY_FOLDERS.isdisjoint([*folders, name]):
        return True
    return not is_folder and bool(_KEY_FILE.fullmatch(name))


def is_ignored_gitignore(item: LeftOut) -> bool:
    return item.reason == "ignored" and f"/{item.path}".endswith("/.gitignore")


def exact_pattern(path: str) -> str:
    """A line for an ignore file that matches just this path."""
    return "/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path).replace("\n", "?") + "\n"


class Selector:
    """Applies the rule during one walk through a folder. Call `enter` for each folder first."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._indexes: dict[str, bytes] = {}
        self._matchers: dict[str, _GitMatcher | _FallbackMatcher] = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def enter(self, prefix: str, gitignore: bytes, index: bytes = b"") -> None:
        """Note the folder's `.gitignore`, and the index of the repository in it, if any."""
        limits.check_ignore_file(f"{prefix}.gitignore", len(gitignore))
        if index:
            self._indexes[prefix] = index
        gitignore = gitignore or os.fsencode(self._rules.gitignores.get(prefix, ""))
        patterns = gitignore.removeprefix(_BYTE_ORDER_MARK)
        if excludes := self._rules.excludes.get(prefix):
            patterns = os.fsencode(excludes) + b"\n" + patterns
        if patterns.strip() and not repository_of(prefix):
            root = self._root_of(prefix)
            if root not in self._matchers:
                self._matchers[root] = self._new_matcher()
            self._matchers[root].add(prefix.removeprefix(root), patterns)

    def why_left_out(self, path: str, mode: str | None, was_copied: bool = False) -> Reason | None:
        """None if the path travels. A path that `was_copied` earlier counts as tracked."""
        if reason := why_withheld(path, mode, self._rules):
            return reason
        if path in self._rules.hidden:
            return "ignored"
        if was_copied or path in self._rules.tracked or path == ".git":
            return None
        if repository_of(path) not in (None, path):
            return None  # Half a history would be of no use.
        if self._ignores(path, mode == FOLDER):
            return None if self._is_in_index(path) else "ignored"
        if is_key_file(path, mode == FOLDER):
            return None if self._is_in_index(path) else "secret"
        return None

    def _ignores(self, path: str, is_folder: bool) -> bool:
        if is_folder and path.rpartition("/")[2] == "__pycache__":
            return True  # Every Python agent makes one, also where nobody wrote a `.gitignore`.
        # The rules around a nested repository, and not those in it, decide about its `.git`.
        root = self._root_of(path.removesuffix("/.git"))
        if self._rules.ignores_all and not root:
            return True
        matcher = self._matchers.get(root)
        return bool(matcher and matcher.ignores(path.removeprefix(root), is_folder))

    def _root_of(self, path: str) -> str:
        return max(filter(path.startswith, self._rules.excludes), key=len, default="")

    def _is_in_index(self, path: str) -> bool:
        return any(
            os.fsencode(inner := path.removeprefix(prefix)) in index and inner in index_paths(index)
            for prefix, index in self._indexes.items()
            if path.startswith(prefix)
        )

    def _new_matcher(self) -> "_GitMatcher | _FallbackMatcher":
        if not git.is_installed():
            return _FallbackMatcher()
        return _GitMatcher(self._rules.ignore_case, self._cleanup)


class _GitMatcher:
    """Asks one `git check-ignore` process, which starts with the first question."""

    def __init__(self, ignore_case: bool, cleanup: contextlib.ExitStack) -> None:
        self._ignore_case, self._cleanup = ignore_case, cleanup
        self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ignore-")))
        self._tree = self._scratch / "tree"
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, prefix: str, patterns: bytes) -> None:
        (self._tree / prefix).mkdir(parents=True, exist_ok=True)
        (self._tree / prefix / ".gitignore").write_bytes(patterns)

    def ignores(self, path: str, is_folder: bool) -> bool:
        if is_folder:  # Git looks at the disk to match a pattern that ends in a slash.
            with contextlib.suppress(FileExistsError):
                (self._tree / path).mkdir(parents=True)
        self._process = process = self._process or self._start()
        assert process.stdin and process.stdout
        process.stdin.write(os.fsencode(f"./{path}\0"))
        answer, poll = b"", select.poll()
        poll.register(process.stdout, select.POLLIN)
        while answer.count(b"\0") < 4:  # The source, the line, the pattern and the path.
            if not (poll.poll(git.TIMEOUT * 1000) and (piece := process.stdout.read(65536))):
                raise WorkspaceError(f"git could not tell whether {path!r} is ignored")
            answer += piece
        source, _, pattern, *_ = answer.split(b"\0")
        return bool(source) and not pattern.startswith(b"!")

    def _start(self) -> subprocess.Popen[bytes]:
        env = git.Git.create(self._scratch / "git").with_env(GIT_WORK_TREE=self._tree).env
        settings = ["-c", f"core.ignoreCase={self._ignore_case}"]
        question = ["check-ignore", "--stdin", "-z", "--no-index", "--verbose", "--non-matching"]
        process = subprocess.Popen(
            [git.find(), *settings, *question],
            cwd=self._tree,
            env=env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not end it while edits are being saved.
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process


class _FallbackMatcher:
    """Serves machines without git, where agents can still be given a copy of a folder."""

    def __init__(self) -> None:
        self._files: dict[str, GitIgnoreSpec] = {}

    def add(self, prefix: str, patterns: bytes) -> None:
        self._files[prefix] = GitIgnoreSpec([])
        for line in os.fsdecode(patterns).splitlines():
            with contextlib.suppress(ValueError, re.error):  # Git skips a malformed line too.
                self._files[prefix] += GitIgnoreSpec.from_lines([line])

    def ignores(self, path: str, is_folder: bool) -> bool:
        for prefix in sorted(filter(path.startswith, self._files), reverse=True):
            inner = path.removeprefix(prefix) + ("/" if is_folder else "")
            if (verdict := self._files[prefix].check_file(inner).include) is not None:
                return verdict
        return False

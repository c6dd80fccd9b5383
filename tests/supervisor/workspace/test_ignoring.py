"""What travels is what `git ls-files` lists: into a sandbox, to a child, and back again."""

import os
import random
import shutil
import subprocess

import pytest

from sandbank_supervisor.workspace import Folder, WorkspaceError, limits
from sandbank_supervisor.workspace.store.trees import files_of
from sandbank_supervisor.workspace.sync.forks import fork
from sandbank_supervisor.workspace.sync.mirror import Mirror
from sandbank_supervisor.workspace.sync.user_folder import UserFolder
from sandbank_supervisor.workspace.team.work import TeamWork

FOLDERS = ["a", "b", "data", "a b"]
FILES = ["x.go", "keep.txt", "y.log", "#z", "!n", ":c", "ü", "[k]", "data.go"]
PIECES = [
    *FOLDERS,
    "keep.txt",
    "*",
    "**",
    "*.go",
    "*.log",
    "?",
    "[a-b]",
    "[!a]*",
    "d*t*",
    "*a*t*a*.*",
]
SPECIAL = [
    "*",
    "!*/",
    "!*.go",
    "data/**",
    "!data/keep.txt",
    "\\#z",
    "\\!n",
    "\\[k]",
    "# a",
    "[",
    "a ",
]


@pytest.fixture(autouse=True)
def personal(tmp_path, monkeypatch):
    """The user's own ignore file, where git looks for it by default."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    (tmp_path / "config/git").mkdir(parents=True)
    return tmp_path / "config/git/ignore"


def git(path, *arguments):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.check_output(["git", "--literal-pathspecs", *identity, *arguments], cwd=path)


def listed_by_git(path):
    listing = git(path, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return set(os.fsdecode(listing).split("\0")[:-1])


def random_rules(chance):
    def pattern():
        if chance.random() < 0.25:
            return chance.choice(SPECIAL)
        body = "/".join(chance.choices(PIECES, k=chance.choice([1, 1, 2, 2, 3])))
        sign, start, end = (chance.choice(["", "", mark]) for mark in "!//")
        return sign + start + body + end

    return chance.choice(["\n", "\r\n"]).join(pattern() for _ in range(chance.randint(0, 4)))


def random_files(chance):
    def somewhere(name):
        return "/".join([*chance.choices(FOLDERS, k=chance.randint(0, 2)), name])

    files = {somewhere(chance.choice(FILES)): "" for _ in range(30)}
    return files | {somewhere(".gitignore"): random_rules(chance) for _ in range(2)}


def files_in(place):
    return {path for path in place.read() if not path.startswith(".git/") and path[-1] != "/"}


@pytest.mark.parametrize("seed", range(24))
async def test_what_travels_is_what_git_lists(folder, personal, far, tmp_path, seed):
    chance, prefix = random.Random(seed), ["", "a/", "data/b/"][seed % 3]
    top = folder("top").write({prefix + "first": ""})
    git(top.path, "init", "-q")
    mine = folder(f"top/{prefix}").write(given := random_files(chance))
    git(mine.path, "add", "--force", "first", *chance.sample(sorted(given), 3))
    git(mine.path, "commit", "-qm", "first")
    top.write({name: random_rules(chance) for name in (".gitignore", ".git/info/exclude")})
    top.write({"data/.gitignore": random_rules(chance)})
    personal.write_text(random_rules(chance))

    work = TeamWork(tmp_path / "run/work/1")
    await work.read_folder(UserFolder(mine.path), history=None)
    is_remote = seed % 4 == 0
    agent = (Mirror if is_remote else Folder)(tmp_path / "agent")
    await work.fill(agent, "agent")
    await fork(work.store, agent, child := folder("child", rules=agent.rules))
    assert files_in(folder("agent")) == files_in(child) == listed_by_git(mine.path)

    # The agent makes files, and git is asked about the same files in the user's repository.
    if is_remote:
        await agent.connect(far, tmp_path)
    sandbox = folder("far" if is_remote else "agent")
    for path in files_in(mine) - files_in(sandbox):
        if not path.endswith(".gitignore"):
            (mine.path / path).unlink()  # A new rule could make git list what stayed behind.
    git(mine.path, "add", "--force", *listed_by_git(mine.path))
    made = {path: text or "#" for path, text in random_files(chance).items()}
    forced = chance.choice(sorted(made))
    for place in (mine, sandbox):
        git(place.write(made).path, "add", "--force", forced)
    await work.merge(agent, "agent", has_ended=True)
    merged = {path for path, _ in files_of(work.store, work.files(work.merged))}
    assert merged == listed_by_git(mine.path) & files_in(sandbox)


@pytest.mark.parametrize("is_remote", [False, True])
async def test_a_folder_that_ignores_itself_stays_behind(folder, far, store, tmp_path, is_remote):
    source = place = folder("far").write({})
    if is_remote:
        await (source := Mirror(folder("near").write({}).path)).connect(far, tmp_path)
    place.write({"a/cache/.gitignore": "*", "a/cache/x": "", "b/cache/.gitignore": "*", "b/e/": ""})
    forked = await fork(store, source, child := folder("child"))
    assert child.read() == {"b/e/": ""}
    assert is_remote or [item.path for item in forked.left_out] == ["a", "b/cache"]


async def test_without_git_the_gitignore_files_still_apply(folder, store, monkeypatch):
    mine = folder("mine").write({".gitignore": "*.log\n[\n", "d/.gitignore": "!b.log"})
    mine.write(dict.fromkeys(["a.log", "d/a.log", "d/b.log"], ""))
    monkeypatch.setattr(shutil, "which", lambda _: None)
    work = TeamWork(store.path / "work/1")
    await work.read_folder(UserFolder(mine.path), history=None)
    await work.fill(copy := folder("copy"))
    assert set(copy.read()) == {".gitignore", "d/.gitignore", "d/b.log"}


async def test_a_gitignore_over_the_limit_is_refused_and_not_cut(parent, branch, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IGNORE_BYTES", 10)
    parent.write({"d/.gitignore": "first\nsecond\n"})
    with pytest.raises(WorkspaceError, match=r"d/\.gitignore is over 10 bytes"):
        await branch()


async def test_bytecode_stays_behind_unless_git_tracks_it(folder, tmp_path):
    mine = folder("mine").write({"a.py": "", "__pycache__/a.pyc": "", "b/__pycache__/kept": ""})
    git(mine.path, "init", "-q")
    git(mine.path, "add", "b")
    work = TeamWork(tmp_path / "run/work/1")
    await work.read_folder(UserFolder(mine.path), history=None)
    await work.fill(Folder(tmp_path / "agent"), "agent")
    assert files_in(folder("agent")) == {"a.py", "b/__pycache__/kept"}

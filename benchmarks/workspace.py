"""Times a workspace against git doing the same, and measures memory.

The two alternate, so that a busy machine slows both. Prints the ratios of their medians.
With SANDBANK_WORKSPACE_URL it measures PostgreSQL, and leaves 2 GiB there: use a scratch database.
"""

import asyncio
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandbank_supervisor.workspace import Folder, open_workspace, prune_workspace
from sandbank_supervisor.workspace.store.objects import Store
from sandbank_supervisor.workspace.sync.forks import fork

FILES = 10_000
CHECKPOINTS = 2_500
ROUNDS = 5
NAME = f"benchmark-{os.urandom(4).hex()}"
GIT_ENV = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
seconds: defaultdict[str, list[float]] = defaultdict(list)


@contextmanager
def timing(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name].append(time.perf_counter() - start)


def git(folder: Path, *arguments: str | Path) -> None:
    settings = ["-c", "user.name=b", "-c", "user.email=b@example.com", "-c", "gc.auto=0"]
    command = ["git", *settings, *arguments]
    subprocess.run(command, cwd=folder, env=GIT_ENV, check=True, stdout=subprocess.DEVNULL)


def project(path: Path, files: int) -> Path:
    chance = random.Random(0)
    for n in range(files):
        file = path / f"p{n // 500}" / f"m{n // 20}" / f"f{n}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"value_{i} = {chance.getrandbits(32)}\n" for i in range(100)))
    (path / ".gitignore").write_text("*.pyc\nbuild/\n")
    return path


async def small(home: Path) -> None:
    source = project(home / "small", 50)
    for n in range(ROUNDS):
        with timing("first fork of 50 files"):
            await fork(Store(home / f"store{n}"), Folder(source), Folder(home / f"child{n}"))


async def large(home: Path) -> None:
    source = project(home / "source", FILES)
    git(source, "init", "-q", "-b", "main")
    git(source, "add", "-A")
    git(source, "commit", "-qm", "start")
    async with await open_workspace(NAME, home=home) as workspace:
        with timing("first take"):
            await workspace.take(Folder(source))
        for n in range(ROUNDS):
            with timing("git worktree add"):
                git(source, "worktree", "add", "-q", "--detach", home / f"git{n}")
            with timing("materialise"):
                checkout = await workspace.materialize(Folder(home / f"ours{n}"), label="agent")
        await checkout.sync()
        for n in range(3 * ROUNDS):
            for folder in (home / "git0", home / f"ours{ROUNDS - 1}"):
                (folder / "p3/m80/f1600.py").write_text(f"edit = {n}\n")
            with timing("git add -A && git commit"):
                git(home / "git0", "add", "-A")
                git(home / "git0", "commit", "-qm", "edit")
            with timing("sync one change"):
                assert (await checkout.sync()).changed == ("p3/m80/f1600.py",)
            with timing("write one file"):
                await workspace.write("/memory/note", str(n))


async def history(home: Path) -> None:
    """What a run asks of a workspace, in a new one and in one with many checkpoints."""
    source = project(home / "source", 50)
    async with await open_workspace(NAME + "-old", home=home) as workspace:
        await workspace.take(Folder(source))
        for n in range(CHECKPOINTS):
            await workspace.write("/files/note", str(n))
            await workspace.checkpoint(f"step {n}")
        size = disk_use(workspace.store.path)
    for n in range(3 * ROUNDS):
        for age in ("new", "old"):
            with timing(f"a run in the {age} workspace"):
                async with await open_workspace(f"{NAME}-{age}", home=home) as workspace:
                    await workspace.take(Folder(source))
                    await workspace.checkpoint("before")
                    checkout = await workspace.materialize(Folder(home / f"{age}{n}"), label="a")
                    (home / f"{age}{n}/edit").write_text(str(n))
                    await checkout.sync()
                    await workspace.diff("before")
    async with await open_workspace(NAME + "-old", home=home) as workspace:
        with timing("diff against the first revision"):
            await workspace.diff(1)
    with timing("prune"):
        await prune_workspace(NAME + "-old", "current", home=home)
    left = disk_use(workspace.store.path)
    print(
        f"{CHECKPOINTS:,} writes and checkpoints: {size / 1e6:.0f} MB, pruned: {left / 1e6:.1f} MB"
    )


def disk_use(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


async def gigabyte(home: Path) -> None:
    (home / "source").mkdir()
    with open(home / "source/big", "wb") as file:
        file.writelines([os.urandom(1 << 20)] * 1024)
    async with await open_workspace(NAME + "-big", home=home) as workspace:
        await workspace.take(Folder(home / "source"))
        (home / "source/big").unlink()
        if "several-machines" in workspace.capabilities:
            shutil.rmtree(workspace.store.path)  # So that the file comes from the database.
    async with await open_workspace(NAME + "-big", home=home) as workspace:
        checkout = await workspace.materialize(Folder(home / "box"), label="agent")
        with open(home / "box/big", "ab") as file:
            file.write(b"more")
        assert (await checkout.sync()).changed == ("big",)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"peak memory, materialising and syncing a 1 GiB file: {peak / 1e6:.0f} MB (target: 200)")


def main() -> None:
    for part in (small, large, history, gigabyte):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as home:
                asyncio.run(part(Path(home)))
    median = {name: statistics.median(times) for name, times in seconds.items()}
    for name, value in median.items():
        print(f"{name}: {value * 1000:.0f} ms")
    for ours, theirs, target in [
        ("materialise", "git worktree add", 1.5),
        ("sync one change", "git add -A && git commit", 2),
        ("a run in the old workspace", "a run in the new workspace", 1.2),
    ]:
        if ours in median:
            print(f"{ours} / {theirs}: {median[ours] / median[theirs]:.2f} (target: {target})")


if __name__ == "__main__":
    main()

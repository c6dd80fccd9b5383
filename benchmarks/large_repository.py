"""Times a Task in a large repository with prepared dependencies, against `git worktree add`.

A lead on bubblewrap clocks each Task from its call to its merged result. The child changes one
file. Each Task is followed by a `git worktree add` of the same repository, so that both meet the
same machine. Then eight children run together, and their folders are measured.
"""

import asyncio
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from sandbank_supervisor import PrepareSpec, Session, SubagentType
from sandbank_supervisor.sandboxes.bubblewrap import BubblewrapProvider

TRACKED, PREPARED, FILES_IN_A_FOLDER = 10_000, 30_000, 20
CHILDREN = 8

INSTALL = f"""
import os
for n in range({PREPARED}):
    os.makedirs(folder := f"node_modules/package{{n // {FILES_IN_A_FOLDER}}}", exist_ok=True)
    with open(f"{{folder}}/{{n}}.js", "w") as file:
        file.write(os.urandom(4000).hex())
"""
LEAD = """
import concurrent.futures, time, sandbank_agent
with sandbank_agent.Client() as me, concurrent.futures.ThreadPoolExecutor(8) as pool:
    for request in me.messages():
        began = time.perf_counter()
        for result in pool.map(lambda file: me.task(file, subagent_type="coder"), request.payload):
            assert not result.get("error"), result
        seconds = time.perf_counter() - began
        assert all(open(file).read().endswith("changed\\n") for file in request.payload)
        request.reply(seconds)
"""
CHILD = 'echo changed >> "$(cat)"; [ ! -d node_modules ] || test -s node_modules/package0/0.js'


def source_file(n: int) -> str:
    return f"src/part{n // FILES_IN_A_FOLDER}/{n}.js"


def git(project: Path, *arguments: str | Path) -> None:
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=project, check=True, capture_output=True)


def make_project(project: Path) -> None:
    numbers = random.Random(0)
    for n in range(TRACKED):
        (file := project / source_file(n)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"const v{i} = f({numbers.random()});\n" for i in range(100)))
    for name, text in {
        ".gitignore": "node_modules/",
        "install.py": INSTALL,
        "lead.py": LEAD,
    }.items():
        (project / name).write_text(text)
    git(project, "init")
    git(project, "add", ".")
    git(project, "-c", "gc.auto=0", "commit", "-m", "Start")
    git(project, "gc")  # As in a clone.


def megabytes(*folders: Path) -> float:
    # Without root, du cannot look into the empty work folder of an overlay, and says so.
    listing = subprocess.run(["du", "-skc", *folders], capture_output=True, text=True).stdout
    return int(listing.split()[-2]) * 1024 / 1e6


async def measure(title: str, scratch: Path, prepare: PrepareSpec | None, rounds: int) -> float:
    """Prints the times, and returns the megabytes that the eight children take."""
    project, tasks, worktrees = scratch / "project", [], []
    types = {"coder": SubagentType(command=CHILD)}
    options = {"prepare": prepare, "subagents": types, "max_concurrent": CHILDREN}
    async with Session(["bubblewrap"], home=scratch / "home", **options) as session:
        await session.spawn("lead", "python3 lead.py", files=project, tools=["Task"])
        for n in range(rounds):
            tasks.append(await session.ask("lead", "edit", [source_file(n)]))
            began = time.perf_counter()
            worktree = scratch / f"worktree-{session.id}-{n}"
            await asyncio.to_thread(git, project, "worktree", "add", "--detach", worktree)
            worktrees.append(time.perf_counter() - began)
        await session.ask("lead", "edit", [source_file(rounds + n) for n in range(CHILDREN)])
        size = megabytes(*(agent.files.parent for agent in session.agents[-CHILDREN:]))
    task, baseline = statistics.median(tasks), statistics.median(worktrees)
    print(
        f"{title}: Task {task:.2f} s (the first {tasks[0]:.2f} s), git worktree add "
        f"{baseline:.2f} s, ratio {task / baseline:.2f}; {CHILDREN} children {size:,.1f} MB"
    )
    return size


async def main(scratch: Path) -> None:
    make_project(scratch / "project")
    prepare = PrepareSpec("python3 install.py")
    plain = await measure("No dependencies", scratch, None, 7)
    mounted = await measure("Overlay mounts", scratch, prepare, 7)
    with mock.patch.object(BubblewrapProvider, "can_overlay", return_value=False):
        copied = await measure("Copies", scratch, prepare, 3)
    size = megabytes(scratch / "home/prepared")
    print(
        f"Prepared: {size:,.0f} MB. Having it adds to {CHILDREN} children "
        f"{(mounted - plain) / size:.2%} of that with overlays, and {(copied - plain) / size:.0%} "
        "with copies. The targets with overlays are a ratio of 1.5, and 10%."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))

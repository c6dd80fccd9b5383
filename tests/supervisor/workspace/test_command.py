"""`sandbank workspace`."""

import asyncio
import json
import os

from sandbank_supervisor.workspace import open_workspace
from support.command import Sandbank


def test_a_teams_work_is_inspected_applied_and_rolled_back(tmp_path, folder, name):
    sandbank = Sandbank(tmp_path)

    def run(command, *arguments, status=0):
        done = sandbank.here("workspace", command, name, *arguments)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    assert "no workspace" in run("log", status=1)
    project = folder("project").write({"a": "old", ".git/HEAD": "mine"})
    box = folder("box")

    async def work():
        async with await open_workspace(name, url="", home=sandbank.home) as ws:
            await ws.take(project)
            checkout = await ws.materialize(box, label="coder")
            box.write({"a": "new", "b\x1b[2J": ""})
            await checkout.sync()

    asyncio.run(work())
    [row] = sandbank.here("workspace", "list").stdout.splitlines()
    assert row.startswith(name) and row.endswith(f"revision 4     {project.path}")
    assert "after coder (2 changes)" in run("log").splitlines()[0]
    listed = run("diff")
    assert listed.startswith("M /files/a\nA /files/b") and "\x1b" not in listed
    project.write({"a": "mine"})
    assert "'a' (content" in run("apply", status=1)
    project.write({"a": "old"})
    objects = set(sandbank.home.glob("workspaces/*/objects/*/*"))
    project.write({"private": os.urandom(300_000)})
    assert "Changed 2 paths" in run("apply")
    new = set(sandbank.home.glob("workspaces/*/objects/*/*")) - objects
    assert sum(path.stat().st_size for path in new) < 10_000
    project.write({"private": None})
    assert project.read() == box.read() | {".git/HEAD": "mine"}
    assert f"rollback {name} 5" in run("rollback", "2")
    assert json.loads(run("diff", "2", "--json")) == {"added": [], "modified": [], "removed": []}
    assert "not empty" in run("export", ".", status=1)
    run("export", tmp_path / "out", "--ref", "after coder")
    assert folder("out").read() == box.read()
    assert "Deleted 3 revisions before revision 6" in run("prune", "current")
    assert run("log").splitlines()[0].endswith("prune        before 6")

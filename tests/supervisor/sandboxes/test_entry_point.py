"""The provider that docs/reference/sandboxes.md shows, added as another package would add it."""

import asyncio
import json
import re
import runpy
import subprocess
import sys
import tomllib

import pytest

from sandbank_supervisor.waiting import cancel_and_wait
from support.command import ROOT, Sandbank, environment
from support.waiting import cancel_at_each_step


@pytest.fixture
def site(tmp_path):
    """A folder for PYTHONPATH, with the page's files and the metadata that pip would write."""
    page = (ROOT / "docs/reference/sandboxes.md").read_text(encoding="utf-8")
    files = dict(re.findall(r'(?s)```\w+ title="([^"]+)"[^\n]*\n(.*?)```', page))
    assert files["folders.py"].count("\n") < 60
    points = tomllib.loads(files.pop("pyproject.toml"))["project"]["entry-points"]
    [(group, offered)] = points.items()
    offered |= {"local": "folders:Folders", "misnamed": "folders:Folders"}
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in offered.items())]
    info = "sandbank_folders-1.0.dist-info"
    files[f"{info}/METADATA"] = "Metadata-Version: 2.1\nName: sandbank-folders\nVersion: 1.0\n"
    files[f"{info}/entry_points.txt"] = "\n".join(lines)
    (tmp_path / "site" / info).mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "site" / name).write_text(text, encoding="utf-8")
    return tmp_path / "site"


@pytest.mark.parametrize(
    "command",
    [
        ["pytest", "check_folders.py", "-k", "usable"],
        ["sandbank_supervisor.sandboxes.suite", "folders"],
    ],
    ids=["imported", "by name"],
)
def test_it_passes_the_suite(site, home, command):
    env = environment(home, PYTHONPATH=str(site))
    run = subprocess.run(
        [sys.executable, "-m", *command], cwd=site, env=env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"\d+ passed", run.stdout) and "skipped" not in run.stdout


async def test_a_cancelled_script_leaves_no_process_that_could_write_to_the_folder(
    site, tmp_path, sleepers
):
    channel = runpy.run_path(str(site / "folders.py"))["Shell"](tmp_path)
    running = asyncio.create_task(channel.run(f"{sleepers.command} >/dev/null 2>&1; true"))
    await sleepers.reach(1)
    await cancel_and_wait(running)
    await sleepers.reach(0)


async def test_a_script_can_be_cancelled_while_its_shell_starts(site, tmp_path, sleepers):
    channel = runpy.run_path(str(site / "folders.py"))["Shell"](tmp_path)
    await cancel_at_each_step(lambda: channel.run(f"{sleepers.command}; true"))


def test_it_is_listed_and_cannot_replace_one_of_ours(site, tmp_path):
    report = Sandbank(tmp_path)("doctor", "--json", env={"PYTHONPATH": str(site)})
    reasons = {row["name"]: row["reason"] for row in json.loads(report.stdout)["providers"]}
    assert (reasons["folders"], reasons["local"]) == (None, None)
    assert "whose `name` is 'misnamed'" in reasons["misnamed"]

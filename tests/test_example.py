"""The team of `make run` gives the same answer as one plain process."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import ROOT, Sandbank, finish
from support.processes import reader_of
from support.programs import require
from support.relay import until

EXAMPLE = ROOT / "examples/complexity"
TANGLED = """
def tangled(items):
    def inner():
        return 1 if items else 2
    for item in items:
        if item and item.ready or not items:
            try:
                return [x for x in item if x]
            except TypeError:
                pass
"""


def in_one_process(*folder):
    return json.loads(subprocess.check_output([sys.executable, EXAMPLE / "complexity.py", *folder]))


def lead_of(run):
    return json.loads(run.stdout)["agents"][0]


@pytest.fixture
def sandbank(tmp_path):
    sandbank = Sandbank(tmp_path)
    shutil.copytree(EXAMPLE, sandbank.folder, dirs_exist_ok=True)
    return sandbank


@pytest.fixture(params=["bubblewrap", "local"])
def provider(request, sandbank):
    if request.param == "bubblewrap":
        require("bwrap")
    team = sandbank.folder / "team.toml"
    team.write_text(team.read_text().replace('"bubblewrap", "local"', f'"{request.param}"'))


@pytest.fixture
def source(tmp_path):
    package = Path(json.__file__).parent.with_name("logging")
    return shutil.copytree(package, tmp_path / "some code", ignore=shutil.ignore_patterns("*.pyc"))


def test_the_measure(tmp_path):
    (tmp_path / "a.py").write_text(TANGLED)
    (tmp_path / "broken.py").write_text("def (")
    assert in_one_process(tmp_path) == {
        "files": 2,
        "functions": 2,
        "unreadable": ["broken.py"],
        "top": [
            {"complexity": 8, "name": "tangled", "file": "a.py", "line": 2},
            {"complexity": 2, "name": "inner", "file": "a.py", "line": 3},
        ],
    }


@pytest.mark.slow
def test_the_standard_library(sandbank):
    process = sandbank.start("run", "--json", env={"FOLDER": ""})
    expected = in_one_process()
    run = finish(process)
    assert run.returncode == 0, run.stderr
    assert lead_of(run)["result"] == expected
    assert expected["functions"] > 10_000


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker through /proc")
def test_any_folder_with_a_worker_killed_in_the_middle_of_a_batch(sandbank, provider, source):
    # A named pipe among the sources holds up the worker that reads it.
    pipe = source / "held.py"
    os.mkfifo(pipe)
    with (
        pipe.open("r+b", buffering=0),
        sandbank.start("run", "--json", env={"FOLDER": str(source)}) as process,
    ):
        try:
            worker = until(lambda: reader_of(pipe), timeout=60)
            pipe.unlink()
            pipe.write_text(TANGLED)
            os.kill(worker, signal.SIGKILL)
            run = finish(process)
        finally:
            process.kill()
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("restarting") == 1
    assert lead_of(run)["result"] == in_one_process(source)


def test_a_folder_without_python_ends_the_whole_team(sandbank, tmp_path):
    (tmp_path / "empty").mkdir()
    run = sandbank("run", "--json", env={"FOLDER": str(tmp_path / "empty")})
    assert run.returncode == 1
    assert "no Python files" in lead_of(run)["summary"]

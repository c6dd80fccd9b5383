"""From `sandbank init --coding` to a tested branch, with a scripted model and real installers."""

import contextlib
import json
import re
import subprocess
import threading
from dataclasses import dataclass

import pytest
from uv import find_uv_bin

from support.clouds.core import Machine
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.command import Sandbank
from support.models import Call, turns
from support.programs import require
from support.registry import PACKAGE, Registry, add_npm_package, add_wheel

# A build backend in the project itself, so that the index need not serve one.
BACKEND = f"""
import os, zipfile
def build_editable(folder, *args, **kwargs):
    with zipfile.ZipFile(f"{{folder}}/calc-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("calc.pth", os.path.abspath("src"))
        info = "calc-1.dist-info"
        metadata = "Metadata-Version: 2.1\\nName: calc\\nVersion: 1\\nRequires-Dist: {PACKAGE}\\n"
        wheel.writestr(f"{{info}}/METADATA", metadata)
        wheel.writestr(f"{{info}}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{{info}}/RECORD", "")
    return "calc-1-py3-none-any.whl"
"""
PYPROJECT = f"""
[project]
name = "calc"
version = "1"
requires-python = ">=3.9"
dependencies = ["{PACKAGE}"]
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
PYTHON_FILES = {
    ".gitignore": "__pycache__/\n",
    "pyproject.toml": PYPROJECT,
    "backend.py": BACKEND,
    "src/calc.py": """
add = lambda a, b: a - b

double = lambda a: a * 3

half = lambda a: a / 4
""",
    "tests/test_calc.py": f"""
import unittest, {PACKAGE}
from calc import add, double, half
class Test(unittest.TestCase):
    def test_add(self): self.assertEqual(add(1, 2), 3)
    def test_double(self): self.assertEqual(double(2), 4)
    def test_half(self): self.assertEqual(half(8), 4)
""",
}
NODE_FILES = {
    ".gitignore": "node_modules/\n",
    "package.json": json.dumps(
        {"scripts": {"test": "node test.js"}, "dependencies": {PACKAGE: "1.0.0"}}
    ),
    "calc.js": """
exports.add = (a, b) => a - b

exports.double = a => a * 3

exports.half = a => a / 4
""",
    "test.js": f"""
require("{PACKAGE}/package.json")
const {{ add, double, half }} = require("./calc"), only = process.argv[2]
const passed = {{ add: add(1, 2) == 3, double: double(2) == 4, half: half(8) == 4 }}
for (const name in passed)
  if (!passed[name] && (!only || only == name)) throw Error(`test_${{name}}`)
""",
}


@dataclass
class Project:
    files: dict
    source: str
    run_test: str


PROJECTS = {
    "pip": Project(PYTHON_FILES, "src/calc.py", "python -m unittest discover -s tests -k"),
    "uv": Project(
        {**PYTHON_FILES, "pyproject.toml": f"{PYPROJECT}[tool.uv]\n"},
        "src/calc.py",
        "uv run python -m unittest discover -s tests -k",
    ),
    "npm": Project(NODE_FILES, "calc.js", "npm test --"),
}


@pytest.fixture
def index(tmp_path):
    (folder := tmp_path / "index").mkdir()
    with Registry(folder) as index:
        url = f"http://127.0.0.1:{index.port}"
        add_wheel(folder)
        add_npm_package(folder, url)
        index.env = {
            "PIP_INDEX_URL": f"{url}/simple",
            "UV_DEFAULT_INDEX": f"{url}/simple",
            "npm_config_registry": f"{url}/npm",
        }
        yield index


@pytest.fixture
def provider(request, tmp_path, monkeypatch):
    """The remote stand-in's image has the package managers."""
    with contextlib.ExitStack() as stack:
        env = {}
        if request.param == "e2b":
            (programs := tmp_path / "image").mkdir()
            (programs / "uv").symlink_to(find_uv_bin())
            for name in ("node", "npm"):
                (programs / name).symlink_to(require(name))
            monkeypatch.setattr(Machine, "search_path", f"{programs}:{Machine.search_path}")
            env = stack.enter_context(E2B()).env
        stack.enter_context(loopback_only(env))
        yield request.param


@pytest.mark.parametrize(
    ("tool", "provider"),
    [("pip", "bubblewrap"), ("npm", "bubblewrap"), ("uv", "e2b"), ("npm", "e2b")],
    indirect=["provider"],
)
def test_a_team_mends_a_project_and_leaves_a_branch(tool, provider, server, index, tmp_path):
    project, sandbank = PROJECTS[tool], Sandbank(tmp_path)
    env = {**server.env, **index.env}

    def git(*arguments):
        identity = ["-c", "user.name=User", "-c", "user.email=user@example.com"]
        command = ["git", *identity, *arguments]
        return subprocess.check_output(command, cwd=sandbank.folder, text=True).strip()

    for name, text in {**project.files, "notes.txt": "Old\n"}.items():
        (sandbank.folder / name).parent.mkdir(exist_ok=True)
        (sandbank.folder / name).write_text(text)
    done = sandbank.here("init", "--coding", env=env)
    assert f"Found a project for {tool}." in done.stdout
    if provider != "bubblewrap":
        team = (sandbank.folder / "team.toml").read_text().replace('"bubblewrap"', f'"{provider}"')
        (sandbank.folder / "team.toml").write_text(re.sub(r"(?m)^mounts.*", "", team))
    git("init", "-q", "-b", "main")
    git("add", ".")
    git("commit", "-qm", "Break it")

    def meanwhile(_):
        """The user commits, and begins another edit. Nothing may be downloaded from here on."""
        (sandbank.folder / "notes.txt").write_text("Committed meanwhile\n")
        git("commit", "-qam", "Take notes")
        (sandbank.folder / "notes.txt").write_text("Not committed\n")
        assert index.requests
        index.requests.clear()
        return Call("Bash", command=f"git log --format=%s && {project.run_test} add")

    def mend(name, old, new):
        return [
            Call("Edit", file_path=project.source, old_string=old, new_string=new),
            Call("Bash", command=f"{project.run_test} {name} && git commit -qam 'Mend {name}'"),
        ]

    both_have_started = threading.Barrier(2, timeout=80)

    def coder(name, old, new):
        edit, commit = mend(name, old, new)
        return [lambda _: (both_have_started.wait(), edit)[1], commit, f"Mended {name}."]

    tasks = [
        Call("Task", description=name, prompt=f"Mend {name}", subagent_type="coder")
        for name in ("add", "double")
    ]
    # Each edit changes the file's size, or within one second Python would keep its old bytecode.
    server.script = turns(
        {
            "Repair it": [meanwhile, tasks, "Too early.", *mend("half", "/ 4", "/ 2."), "Done."],
            "Mend add": coder("add", "a - b", "(a + b)"),
            "Mend double": coder("double", "* 3", "* 2.000"),
        }
    )
    done = sandbank.here("run", "--prompt", "Repair it", env=env)

    assert done.returncode == 0, done.stdout + done.stderr
    assert not index.requests
    lead = server.last("Repair it")
    assert lead.results[0]["exit_code"] == 1 and "Break it" in json.dumps(lead.results[0])
    assert "test_half" in lead.said and "test_add" not in lead.said
    for conversation in (lead, server.last("Mend add"), server.last("Mend double")):
        assert conversation.results[-1]["exit_code"] == 0, conversation.results[-1]

    assert sandbank.here("branch", "--name", "mended").returncode == 0
    assert git("log", "--format=%s", "main").split("\n") == ["Take notes", "Break it"]
    assert git("status", "--short", "--branch", "--ignored") == "## main\n M notes.txt"
    assert (sandbank.folder / "notes.txt").read_text() == "Not committed\n"
    commits = git("log", "--no-merges", "--format=%an: %s", "main..mended").split("\n")
    assert sorted(re.sub(r"-\d", "", commit) for commit in commits) == [
        "coder: Mend add",
        "coder: Mend double",
        "lead: Mend half",
    ]
    git("merge", "-q", "--no-edit", "mended")
    assert git("diff", "--name-only", "HEAD^", "HEAD") == project.source
    mended = project.files[project.source].replace("a - b", "(a + b)").replace("3", "2.000")
    assert (sandbank.folder / project.source).read_text() == mended.replace("/ 4", "/ 2.")

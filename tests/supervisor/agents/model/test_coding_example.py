"""The example team repairs a project. Two fixers edit one file at the same time."""

import json
import subprocess
import sys
import threading

from support.command import ROOT, Sandbank
from support.models import MODELS, Call, turns

BROKEN = "def add(a, b):\n    return a - b\n\n\ndef double(a):\n    return a * 3\n"
TESTS = """
import unittest
from calc import add, double

class Test(unittest.TestCase):
    def test_add(self): self.assertEqual(add(1, 2), 3)
    def test_double(self): self.assertEqual(double(2), 4)
"""


def test_a_lead_and_two_subagents_repair_a_project(server, model, tmp_path):
    sandbank = Sandbank(tmp_path)

    def git(*arguments):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        return subprocess.check_output(
            ["git", *identity, *arguments], cwd=sandbank.folder, text=True
        )

    (sandbank.folder / "calc.py").write_text(BROKEN)
    (sandbank.folder / "test_calc.py").write_text(TESTS)
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Break it")
    team = (ROOT / "examples/coding/team.toml").read_text().replace(MODELS["anthropic"], model)
    (sandbank.folder / "team.toml").write_text(team)
    together = threading.Barrier(2, timeout=30)

    def run_tests(which=""):
        return Call("Bash", command=f"python3 -B -m unittest {which}")

    def fixer(name, old, new):
        def edit(_):
            together.wait()
            return Call("Edit", file_path="calc.py", old_string=old, new_string=new)

        return [edit, run_tests(f"-k {name}"), f"Mended {name}."]

    tasks = [
        Call("Task", description=name, prompt=f"Mend {name}", subagent_type="fixer")
        for name in ("add", "double")
    ]
    server.script = turns(
        {
            "tests pass": [run_tests(), tasks, run_tests(), "They pass."],
            "Mend add": fixer("add", "a - b", "a + b"),
            "Mend double": fixer("double", "* 3", "* 2"),
        }
    )
    done = sandbank.here("run", "--json", env=server.env)
    assert done.returncode == 0, done.stderr
    before, first, second, after = server.last("tests pass").results
    assert (before["exit_code"], after["exit_code"]) == (1, 0)
    assert (first["result"], second["result"]) == ("Mended add.", "Mended double.")
    lead, *fixers = json.loads(done.stdout)["agents"]
    assert (lead["summary"], len(fixers)) == ("They pass.", 2)
    assert lead["usage"]["input_tokens"] == 400 and lead["usage"]["cost"] > 0

    assert (sandbank.folder / "calc.py").read_text() == BROKEN
    git(f"--work-tree={lead['files']}", "add", "--all", "--", ":!team.toml")
    assert git("diff", "--cached", "--name-only") == "calc.py\n"
    git("restore", ".")
    subprocess.run([sys.executable, "-m", "unittest"], cwd=sandbank.folder, check=True)

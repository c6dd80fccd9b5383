"""The main job runs outside the checkout, installed as a user would. This needs a package index."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from support.command import ROOT, environment
from support.programs import require

pytestmark = pytest.mark.timeout(600)

SOURCES = ("pyproject.toml", "README.md", "LICENSE", "relay", "agent_client", "supervisor")


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--retries=1", "--disable-pip-version-check"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    if done.returncode and "new connection" in done.stderr and not os.environ.get("CI"):
        pytest.skip("needs a package index: run `make test` again with a network")
    assert done.returncode == 0, done.stdout + done.stderr


def wheel(source):
    pip("wheel", "--no-deps", "--wheel-dir", source.parent, source)
    [built] = source.parent.glob("sandbank-*.whl")
    with zipfile.ZipFile(built) as archive:
        names = archive.namelist()
    packages = ("sandbank_agent", "sandbank_relay", "sandbank_supervisor")
    assert {f"{package}/py.typed" for package in packages} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    return built


def git_url(source):
    git = [require("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in ("init", "add .", "commit --no-gpg-sign --no-verify -m all"):
        subprocess.run([*git, *arguments.split()], check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_installed_copy_runs_a_team(package, tmp_path):
    source, programs = tmp_path / "source", tmp_path / "venv/bin"
    shutil.copytree(
        ROOT,
        source,
        ignore=lambda at, names: set(names) - set(SOURCES) if at == str(ROOT) else {"__pycache__"},
    )
    venv.create(programs.parent, symlinks=True)
    constraints = ("-c", ROOT / "constraints.txt")
    pip("--python", programs / "python", "install", "--no-compile", *constraints, package(source))
    shutil.rmtree(source)

    def sandbank(*arguments):
        env = environment(tmp_path / "home", PATH=os.defpath)
        command = [programs / "sandbank", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    sandbank("init", "team")
    agents = json.loads(sandbank("run", "team/team.toml", "--json"))["agents"]
    assert [agent["status"] for agent in agents] == ["success"] * 3
    assert agents[0]["result"] == {"words": 13}


@pytest.mark.parametrize("target", ["run", "test", "bench"])
def test_make_replaces_an_installed_copy_with_the_checkout(target, tmp_path):
    def planned():
        command = [require("make"), "--dry-run", target, f"VENV={tmp_path}"]
        return subprocess.check_output(command, cwd=ROOT, env={"PATH": os.defpath}, text=True)

    (tmp_path / "bin").mkdir()
    changed = max((ROOT / name).stat().st_mtime for name in ("pyproject.toml", "constraints.txt"))
    for name in ("bin/pip", "installed-run", "installed-dev", "installed-bench"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (changed + 1, changed + 1))
    assert "pip install" not in planned()

    copy = tmp_path / "lib/python3.11/site-packages/sandbank_relay"
    copy.mkdir(parents=True)
    (copy / "__init__.py").touch()
    assert "pip install" in planned()

"""What `sandbank init --coding` makes of a project. test_coding_team.py runs such teams."""

import os

import pytest

from sandbank_supervisor.specs.team import load_team
from support.command import ROOT

PYTEST = ".venv/bin/python -m pytest -q"
PACKAGE = '[project]\nname = "shop"\noptional-dependencies = { test = ["pytest"], docs = [] }\n'
SCRIPTS = '{"scripts": {"test": "vitest"}}'


@pytest.fixture
def init(sandbank, monkeypatch):
    """Writes these files, and returns the team that is written for them, and what was said."""
    for name in [name for name in os.environ if name not in ("PATH", "HOME")]:
        monkeypatch.delenv(name)

    def init(files, env=None):
        for name, text in files.items():
            (sandbank.folder / name).parent.mkdir(exist_ok=True)
            (sandbank.folder / name).write_text(text)
        done = sandbank.here("init", "--coding", env=env)
        assert done.returncode == 0, done.stderr
        return load_team(sandbank.folder / "team.toml"), done.stdout

    return init


@pytest.mark.parametrize(
    ("files", "command", "inputs", "check"),
    [
        (
            {"pyproject.toml": PACKAGE, "uv.lock": ""},
            "uv sync --compile-bytecode --frozen --extra test &&",
            ["pyproject.toml", "uv.lock"],
            PYTEST,
        ),
        (
            {"pyproject.toml": "\ufeff" + PACKAGE.replace("\n", "\r\n")},
            "pip install -e '.[test]' pytest",
            ["pyproject.toml"],
            PYTEST,
        ),
        (
            {
                "requirements.txt": "",
                "requirements/dev.txt": "",
                "tests/test_a.py": "import unittest",
            },
            "pip install -r requirements.txt -r requirements/dev.txt",
            ["requirements.txt", "requirements/dev.txt"],
            ".venv/bin/python -m unittest discover -s tests",
        ),
        (
            {"package.json": SCRIPTS, "package-lock.json": ""},
            "npm ci",
            ["package.json", "package-lock.json"],
            "npm test",
        ),
        (
            {"package.json": SCRIPTS, "pnpm-lock.yaml": "", "pnpm-workspace.yaml": ""},
            "pnpm install --frozen-lockfile",
            ["**/package.json", "pnpm-lock.yaml", "pnpm-workspace.yaml"],
            "pnpm test",
        ),
        (
            {"Cargo.toml": "", "Cargo.lock": ""},
            "cargo fetch --locked && (cargo test --workspace --no-run || true)",
            ["**/Cargo.toml", "Cargo.lock"],
            "cargo test --workspace --offline",
        ),
        (
            {"go.mod": "", "go.sum": "", "package.json": SCRIPTS},
            "--no-package-lock && go mod download",
            ["package.json", "go.mod", "go.sum"],
            "npm test && go test ./...",
        ),
    ],
)
def test_each_package_manager_is_recognised(init, files, command, inputs, check):
    team, _ = init(files)
    assert command in team.prepare.command
    assert team.prepare.inputs == inputs
    assert team.check == team.agents["lead"].check == check
    assert team.prepare.network is True
    assert not any(each.network for each in (*team.agents.values(), *team.subagents.values()))


def test_without_a_known_project_it_says_what_to_fill_in(init):
    team, said = init({"README": ""})
    assert (team.prepare, team.check) == (None, None)
    assert "fill in [prepare]" in said and "fill in `check`" in said


def test_tools_in_the_users_home_are_mounted_without_its_credentials(init, tmp_path):
    home = tmp_path / "user"
    pnpm = "node/lib/node_modules/pnpm/bin/pnpm.cjs"
    for name in (".cargo/bin/cargo", ".cargo/bin/rustup", "node/bin/node", pnpm, ".rustup/x"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch(0o755)
    (home / "node/bin/pnpm").symlink_to(home / pnpm)
    (tmp_path / "company.pem").touch()
    env = {
        "HOME": str(home),
        "PATH": f"{home}/.cargo/bin:{home}/node/bin",
        "NODE_EXTRA_CA_CERTS": str(tmp_path / "company.pem"),
        "npm_config_registry": "https://name:made-up@registry.example.com",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        files = {"Cargo.toml": "", "package.json": SCRIPTS, "pnpm-lock.yaml": "", "go.mod": ""}
        team, said = init(files, env)
    tools = [".cargo/bin", ".rustup", "node/bin", "node/lib/node_modules/pnpm"]
    lead = team.agents["lead"]
    assert lead.mounts == [str(home / name) for name in tools]
    assert team.prepare.mounts == [env["NODE_EXTRA_CA_CERTS"], *lead.mounts]
    assert team.prepare.pass_env == ["npm_config_registry?", "NODE_EXTRA_CA_CERTS?"]
    assert lead.env == team.prepare.env and not lead.pass_env
    assert "made-up" not in (tmp_path / "project/team.toml").read_text()
    assert "go is not on your PATH. Install it, delete team.toml and run this command again" in said


@pytest.mark.parametrize(
    ("files", "mounted"),
    [(["bin/go", "src/runtime/proc.go"], "sdk"), (["bin/go", ".ssh/key"], "sdk/bin/go")],
)
def test_the_folder_above_go_is_mounted_only_if_it_is_go_itself(init, tmp_path, files, mounted):
    for name in files:
        (tmp_path / "sdk" / name).parent.mkdir(parents=True)
        (tmp_path / "sdk" / name).touch(0o755)
    team, _ = init({"go.mod": ""}, {"PATH": str(tmp_path / "sdk/bin")})
    assert team.agents["lead"].mounts == [str(tmp_path / mounted)]


def test_it_overwrites_nothing_and_names_a_broken_file(sandbank):
    (sandbank.folder / "package.json").write_text("{")
    done = sandbank.here("init", "--coding")
    assert done.returncode == 1 and "package.json is not valid" in done.stderr
    assert not (sandbank.folder / "team.toml").exists()

    (sandbank.folder / "team.toml").write_text("mine")
    assert "Wrote nothing" in sandbank.here("init", "--coding").stderr
    assert (sandbank.folder / "team.toml").read_text() == "mine"


def test_the_example_is_what_it_writes(init, sandbank):
    init({"pyproject.toml": PACKAGE})
    example = ROOT / "examples/coding/team.toml"
    assert (sandbank.folder / "team.toml").read_text() == example.read_text()

"""Writes the team of `sandbank init --coding`, from how a project is installed and tested."""

import json
import os
import re
import shutil
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from string import Template
from typing import Any

from ..disk import read_regular_file
from ..errors import SupervisorError
from ..sandboxes.options import SYSTEM_PATH, WORKDIR

MAX_BYTES = 4 << 20
"""The most bytes that are read from each of the project's files."""
TEST_GROUPS = ("test", "tests", "testing", "dev")
CONNECTION_VARIABLES = ("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE")
VISIBLE_ANYWAY = ("/usr", "/bin", "/nix/store", "/etc/ssl/certs")


@dataclass
class Toolchain:
    """One package manager that the project uses."""

    name: str
    prepare: str
    inputs: list[str]
    check: str | None
    programs: Sequence[str] = ()
    """The programs that it runs, besides Python."""
    index_variables: Sequence[str] = ()
    """The variables with which a user points it at another package index."""
    env: dict[str, str] = field(default_factory=dict)
    """Variables for every sandbox."""


def coding_team(folder: Path) -> tuple[str, list[str]]:
    """The text of the team file, and what to tell the user. Raises SupervisorError."""
    found = [tool for detect in (_python, _node, _cargo, _go) if (tool := detect(folder))]
    check = " && ".join(tool.check for tool in found if tool.check)
    if not check and re.search(r"(?m)^test\s*:", _read(folder / "Makefile")):
        check = "make test"
    names = " and ".join(tool.name for tool in found)
    notes = [f"Found a project for {names}." if found else "Found no package manager's files."]
    if not found:
        notes.append("If the project has dependencies, fill in [prepare].")
    notes.append(f"The tests run with: {check}" if check else "Found no tests: fill in `check`.")

    env = {name: value for tool in found for name, value in tool.env.items()}
    mounts: list[Path] = []
    for program in (program for tool in found for program in tool.programs):
        if location := shutil.which(program):
            mounts += _mounts_for(Path(location), env, notes)
        else:
            notes.append(
                f"{program} is not on your PATH. Install it, delete team.toml and run this command "
                f"again, so that the team file can tell the sandboxes where {program} is."
            )
    shared = _setting("env", env) + _setting(
        "mounts", _portable(mounts), "Your own tools, which the sandboxes could not see otherwise."
    )
    text = Template(Path(__file__).with_name("starter").joinpath("coding.toml").read_text())
    return text.substitute(
        final_check=_check(
            check, "This runs on everyone's merged work, and decides the exit status."
        ),
        prepare=_prepare_table(found, env, mounts),
        lead=_check(
            check, "If this fails after the lead's answer, the lead gets the output and works on."
        )
        + shared,
    ), notes


# Recognising projects


def _python(folder: Path) -> Toolchain | None:
    pyproject = _parse(folder / "pyproject.toml", tomllib.loads)
    requirements = _requirements(folder)
    is_package = bool({"project", "build-system"} & pyproject.keys() or _have(folder, "setup.py"))
    uses_uv = bool(_have(folder, "uv.lock")) or "uv" in _table(pyproject, "tool")
    if not (is_package or uses_uv or requirements):
        return None
    extras = [
        name
        for name in TEST_GROUPS
        if name in _table(pyproject, "project", "optional-dependencies")
    ]
    groups = [name for name in TEST_GROUPS if name in _table(pyproject, "dependency-groups")]
    settings = _have(folder, "pyproject.toml", "setup.py", "setup.cfg")
    tests = _python_tests(folder, [*settings, *requirements, "tox.ini"])
    pytest = ["pytest"] if tests.startswith("pytest") else []
    check = f".venv/bin/python -m {tests}"
    if uses_uv:
        lock = _have(folder, "uv.lock")
        # A Python that uv downloads must lie in the working folder, or no agent would have it.
        words = ['UV_PYTHON_INSTALL_DIR="$PWD/.uv-python" uv sync --compile-bytecode']
        words += ["--frozen"] if lock else []
        words += ["--all-packages"] if "workspace" in _table(pyproject, "tool", "uv") else []
        words += [f"--extra {name}" for name in extras] + [f"--group {name}" for name in groups]
        if pytest:
            words.append("&& (test -e .venv/bin/pytest || uv pip install pytest)")
        inputs = [*settings, *lock, *_have(folder, ".python-version", "uv.toml")]
        variables = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_FIND_LINKS")
        env = {"UV_NO_SYNC": "1"}  # Otherwise `uv run` would try to rebuild the project offline.
        return Toolchain("uv", " ".join(words), inputs, check, ["uv"], variables, env)
    words = ["python3 -m venv .venv"]
    words += ["&& .venv/bin/pip install 'pip>=25.1'"] if groups else []
    words += ["&& .venv/bin/pip install", *(f"-r {name}" for name in requirements)]
    if is_package:
        words.append(f"-e '.[{','.join(extras)}]'" if extras else "-e .")
    words += [*(f"--group {name}" for name in groups), *pytest]
    names = ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS", "NO_INDEX", "TRUSTED_HOST", "CERT")
    inputs = [*settings, *requirements]
    return Toolchain("pip", " ".join(words), inputs, check, (), [f"PIP_{name}" for name in names])


def _requirements(folder: Path) -> list[str]:
    """The project's own requirements, and those for its tests."""
    patterns = ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt")
    for_tests = (
        pattern.format(name)
        for name in TEST_GROUPS
        for pattern in (*patterns, "requirements/{}.txt")
    )
    return _have(folder, "requirements.txt", *for_tests, "tests/requirements.txt")


def _python_tests(folder: Path, settings: Sequence[str]) -> str:
    """The module that runs the tests. It is pytest, unless they are plainly for unittest."""
    if _have(folder, "pytest.ini", "conftest.py", "tests/conftest.py") or any(
        "pytest" in _read(folder / name) for name in settings
    ):
        return "pytest -q"
    files = list(islice(chain(folder.glob("test*.py"), folder.glob("test*/test*.py")), 20))
    texts = [_read(file) for file in files]
    places = {file.parent for file in files}
    if len(places) != 1 or any("unittest" not in text or "pytest" in text for text in texts):
        return "pytest -q"
    [place] = places
    if place == folder or (place / "__init__.py").exists():
        return "unittest"
    # Without this, unittest would find no test, and report a success.
    return f"unittest discover -s {place.name}" if place.name.isidentifier() else "pytest -q"


def _node(folder: Path) -> Toolchain | None:
    if not _have(folder, "package.json"):
        return None
    package = _parse(folder / "package.json", json.loads)
    pnpm_files = _have(folder, "pnpm-lock.yaml", "pnpm-workspace.yaml")
    if pnpm_files or str(package.get("packageManager")).startswith("pnpm"):
        name, locks = "pnpm", pnpm_files
        prepare = "pnpm install" + (" --frozen-lockfile" if "pnpm-lock.yaml" in locks else "")
    else:
        name, locks = "npm", _have(folder, "package-lock.json", "npm-shrinkwrap.json")
        prepare = "npm ci" if locks else "npm install --no-package-lock"
    has_workspaces = "workspaces" in package or "pnpm-workspace.yaml" in locks
    inputs = ["**/package.json" if has_workspaces else "package.json", *locks]
    script = _table(package, "scripts").get("test")
    check = f"{name} test" if script and "no test specified" not in str(script) else None
    variables = ("npm_config_registry", "NPM_CONFIG_REGISTRY", "NODE_EXTRA_CA_CERTS")
    env = {"CI": "true"}  # Test runners then run once, and do not watch for changes.
    if name == "pnpm":
        # Use the installed pnpm. Otherwise every agent would try to download the version that the
        # project names, or to install again. pnpm 10 reads the first variable, and 11 the others.
        # In lower case, the first would not reach a script that runs pnpm itself.
        env["NPM_CONFIG_MANAGE_PACKAGE_MANAGER_VERSIONS"] = "false"
        env |= {"pnpm_config_pm_on_fail": "ignore", "pnpm_config_verify_deps_before_run": "false"}
    return Toolchain(name, prepare, inputs, check, ["node", name], variables, env)


def _cargo(folder: Path) -> Toolchain | None:
    if not _have(folder, "Cargo.toml"):
        return None
    lock = _have(folder, "Cargo.lock")
    fetch = "cargo fetch --locked" if lock else "cargo fetch"
    # Compiling here saves every agent the time. A failure is ignored, as fixing it may be the job.
    prepare = f"{fetch} && (cargo test --workspace --no-run || true)"
    inputs = ["**/Cargo.toml", *lock, *_have(folder, "rust-toolchain.toml", "rust-toolchain")]
    env = {"CARGO_HOME": f"{WORKDIR}/.cargo-home"}
    check = "cargo test --workspace --offline"
    return Toolchain("cargo", prepare, inputs, check, ["cargo"], ["CARGO_HTTP_CAINFO"], env)


def _go(folder: Path) -> Toolchain | None:
    if not (modules := _have(folder, "go.mod")):
        return None
    inputs = [*modules, *_have(folder, "go.sum", "go.work")]
    prepare = "go mod download && (go test -run '^$' ./... || true)"
    env = {"GOPATH": f"{WORKDIR}/.go", "GOCACHE": f"{WORKDIR}/.go/cache", "GOFLAGS": "-modcacherw"}
    variables = ("GOPROXY", "GOPRIVATE", "GONOSUMDB", "GOSUMDB")
    return Toolchain("go", prepare, inputs, "go test ./...", ["go"], variables, env)


def _have(folder: Path, *names: str) -> list[str]:
    return [name for name in names if (folder / name).is_file()]


def _read(path: Path) -> str:
    if not path.is_file():
        return ""
    return read_regular_file(path, MAX_BYTES).decode("utf-8-sig", errors="replace")


def _parse(path: Path, loads: Callable[[str], Any]) -> Mapping[str, Any]:
    try:
        return _table(loads(text)) if (text := _read(path)) else {}
    except (ValueError, RecursionError) as error:
        raise SupervisorError(f"{path} is not valid: {error}") from None


def _table(document: Any, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        document = _table(document).get(key)
    return document if isinstance(document, dict) else {}


# Finding the user's tools


def _mounts_for(program: Path, env: dict[str, str], notes: list[str]) -> list[Path]:
    """The mounts that a sandbox needs to run `program`. They include no folder with credentials."""
    real, folder = program.resolve(), program.parent
    if folder.name == "shims" or real.name == "volta-shim":
        notes.append(
            f"{program} is a version manager's shim, which cannot work in a sandbox. Put the real "
            "program's folder on your PATH, and add it to `mounts`."
        )
        return []
    if folder == Path(sys.executable).parent:
        return []
    is_found = str(folder) in SYSTEM_PATH.split(":")
    if program.name == "cargo" and (folder / "rustup").exists():
        rustup = Path(os.environ.get("RUSTUP_HOME") or Path.home() / ".rustup")
        env["RUSTUP_HOME"] = str(rustup)
        return [folder, rustup]
    if program.name == "go" and (real.parent.parent / "src/runtime").is_dir():
        needed = [real.parent.parent, folder]
    elif package := next((it for it in real.parents if it.parent.name == "node_modules"), None):
        needed = [package, folder]
        if package.name == "corepack":  # It downloads the package manager, which agents need too.
            env["COREPACK_HOME"] = f"{WORKDIR}/.corepack"
    else:
        needed = [real if is_found else program]
    return [path for path in needed if not _is_visible(path) or (path == folder and not is_found)]


def _is_visible(path: Path) -> bool:
    return any(map(path.is_relative_to, VISIBLE_ANYWAY))


def _portable(paths: Iterable[Path]) -> list[str]:
    """The outermost of the paths, written with `~` so that other people can use the team file."""
    paths, home = sorted({*paths}), Path.home()
    outermost = (path for path in paths if not {*path.parents} & {*paths})
    return [
        f"~/{path.relative_to(home)}" if path.is_relative_to(home) else str(path)
        for path in outermost
    ]


# Writing TOML


def _prepare_table(found: Sequence[Toolchain], env: dict[str, str], mounts: list[Path]) -> str:
    if not found:
        return (
            '# [prepare]\n# command = "make install"\n# inputs = ["Makefile"]\n# network = true\n'
        )
    wanted = (*(name for tool in found for name in tool.index_variables), *CONNECTION_VARIABLES)
    passed = [name for name in wanted if os.environ.get(name)]
    return "".join(
        [
            "# Runs once for all agents, and again when the command or an input changes.\n",
            "[prepare]\n",
            _setting("command", " && ".join(tool.prepare for tool in found)),
            _setting("inputs", [name for tool in found for name in tool.inputs]),
            "network = true  # Only for this command. You can give a list of hosts instead.\n",
            _setting("pass_env", [f"{name}?" for name in passed], "Your package index settings."),
            _setting("env", env),
            _setting("mounts", _portable([*mounts, *_files_named_by(passed)])),
        ]
    )


def _files_named_by(variables: Iterable[str]) -> Iterator[Path]:
    """The paths in these variables, such as a company's certificate or a folder of wheels."""
    for path in (Path(os.environ[name]) for name in variables):
        if path.is_absolute() and os.path.exists(path) and not _is_visible(path):
            yield path


def _check(command: str, comment: str) -> str:
    return _setting("check", command, comment) or f'# {comment}\n# check = "make test"\n'


def _setting(key: str, value: str | list[str] | dict[str, str], comment: str = "") -> str:
    """A key and its value in TOML, or nothing for an empty value."""
    if isinstance(value, dict):
        return "".join(_setting(f"{key}.{name}", item) for name, item in value.items())
    text = f"[{', '.join(map(_quoted, value))}]" if isinstance(value, list) else _quoted(value)
    if not value:
        return ""
    return f"# {comment}\n{key} = {text}\n" if comment else f"{key} = {text}\n"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

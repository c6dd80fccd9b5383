"""Imports run one way. Those inside functions, and those for annotations, count too."""

import ast
import re
import subprocess
import sys
import tomllib
from functools import cache
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from importlib.util import resolve_name

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.command import ROOT, Sandbank

CLIENT, RELAY, SUPERVISOR = "sandbank_agent", "sandbank_relay", "sandbank_supervisor"
FOLDERS = {CLIENT: "agent_client", RELAY: "relay", SUPERVISOR: "supervisor"}

# Lowest first. A part imports only from the rows before its own.
LAYERS = {
    RELAY: [
        "home limits run_folder",
        "settings",
        "store",
        "rpc shapes",
        "logs",
        "node",
        "methods",
        "maintenance",
        "web",
        "server",
        "__init__",
    ],
    SUPERVISOR: [
        "errors events front_matter escaping redaction waiting",
        "disk lazy log",
        "policy workspace",
        "sandboxes",
        "artifacts specs",
        "pricing state",
        "agents runs",
        "prepare",
        "session",
        "__init__",
        "cli pytest_plugin",
    ],
}

# For all else, the supervisor is a client of the relay like any other.
SHARED = ("home", "limits", "settings.CENTURY_SECONDS", "settings.is_loopback")
TO_RUN_IT = ("EmbeddedRelay", "Settings", "StartupError")
USES_OF_THE_RELAY = {
    "session.link": TO_RUN_IT,
    "pytest_plugin": TO_RUN_IT,
    "cli.watch.access": TO_RUN_IT,
    "cli.serve": (*TO_RUN_IT, "server"),
    "cli.backup": ("store.sqlite",),
}


@cache
def imports(package):
    """Pairs of a module, and the full name of something that it imports."""
    found, root = set(), ROOT / FOLDERS[package]
    for file in (root / package).rglob("*.py"):
        module = ".".join(file.relative_to(root).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {(module, alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = "." * node.level + (node.module or "")
                source = resolve_name(source, module.rpartition(".")[0])
                found |= {(module, f"{source}.{alias.name}") for alias in node.names}
    assert found
    return found


def within(name, *parents):
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


@pytest.mark.parametrize("package", [CLIENT, RELAY])
def test_the_client_and_the_relay_import_nothing_of_ours(package):
    others = FOLDERS.keys() - {package}
    assert not {(module, name) for module, name in imports(package) if within(name, *others)}


def test_the_supervisor_imports_the_relay_only_to_run_it():
    def is_allowed(module, name):
        own = USES_OF_THE_RELAY.get(module.removeprefix(f"{SUPERVISOR}."), ())
        return within(name.removeprefix(f"{RELAY}."), *SHARED, *own)

    uses = {(module, name) for module, name in imports(SUPERVISOR) if within(name, RELAY)}
    assert not {use for use in uses if not is_allowed(*use)}


@pytest.mark.parametrize("package", LAYERS)
def test_each_part_imports_only_from_lower_layers(package):
    height = {part: n for n, row in enumerate(LAYERS[package]) for part in row.split()}
    files = (ROOT / FOLDERS[package] / package).rglob("*.py")
    parts = {file.relative_to(ROOT).parts[2].removesuffix(".py") for file in files}
    assert parts == height.keys(), "give each part its place in LAYERS"

    def part(name):
        first = name.split(".")[1]
        return first if first in parts else "__init__"

    upward = {
        (module, name)
        for module, name in imports(package)
        if within(name, package)
        and part(module) != part(name)
        and height[part(module)] <= height[part(name)]
    }
    assert not upward


def source_of(name):
    """The module that an imported name comes from, or None if it is not ours."""
    while name and (package := name.partition(".")[0]) in FOLDERS:
        path = ROOT / FOLDERS[package] / name.replace(".", "/")
        if path.is_dir() or path.with_suffix(".py").is_file():
            return name
        name = name.rpartition(".")[0]
    return None


@pytest.mark.parametrize("package", FOLDERS)
def test_no_files_import_each_other_in_a_circle(package):
    order = TopologicalSorter()
    for module, name in imports(package):
        importer, source = module.removesuffix(".__init__"), source_of(name)
        if source and source != importer:
            order.add(importer, source)
    order.prepare()  # Raises CycleError, which names the files.
    assert order.get_ready()


@pytest.mark.parametrize("package", FOLDERS)
def test_no_package_imports_what_is_private_to_another(package):
    others = FOLDERS.keys() - {package}
    uses = {(module, name) for module, name in imports(package) if within(name, *others)}
    assert not {(module, name) for module, name in uses if "._" in name}


def test_the_client_loads_with_the_standard_library_alone():
    code = (
        "import sys; before = set(sys.modules); import sandbank_agent.cli;"
        "from sandbank_agent import *; print(*sys.modules.keys() - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {CLIENT}


def test_a_run_of_commands_imports_no_extra(tmp_path):
    with open(ROOT / "pyproject.toml", "rb") as file:
        extras = tomllib.load(file)["project"]["optional-dependencies"]
    optional = {
        canonicalize_name(Requirement(line).name)
        for extra in extras.keys() - {"dev"}
        for line in extras[extra]
    } - {"sandbank"}
    sandbank = Sandbank(tmp_path)
    (sandbank.folder / "team.toml").write_text('providers = ["local"]\nagents.a.command = "true"')

    done = sandbank("run", "team.toml", env={"PYTHONVERBOSE": "1"})

    assert done.returncode == 0, done.stdout
    owners = packages_distributions()
    modules = set(re.findall(r"(?m)^import '(\w+)", done.stderr))
    loaded = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    assert "pydantic" in loaded
    assert not loaded & optional

"""The supervisor's own Python, as sandboxes on this machine get it."""

import compileall
import contextlib
import functools
import hashlib
import os
import shlex
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import sandbank_agent

from . import keeper

CLIENT = Path(sandbank_agent.__file__).parent
LIBRARY = "lib"
"""The folder, beside the launchers, that holds the client and no other package."""
INSTALLATION_PARTS = ("bin", "lib", "lib64", "include", "ssl", "pyvenv.cfg")
NAMESPACE_DEPTH = 2
NOT_NAMESPACES = {"__pycache__", "build", "dist", "docs", "examples", "node_modules", "tests"}


def launchers(parent: Path) -> Path:
    """A folder in `parent` with `python3`, `python` and `sandbank-agent`, for the front of PATH.

    They are scripts, because a link to a virtual environment's Python would leave the environment.
    """
    _compile_once()
    scripts = _scripts()
    folder = parent / f"bin-{hashlib.sha256(repr((scripts, CLIENT)).encode()).hexdigest()[:12]}"
    if all(os.path.exists(folder / name) for name in scripts):
        return folder
    (folder / LIBRARY).mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / LIBRARY / CLIENT.name).symlink_to(CLIENT)
    for name, script in scripts.items():
        fd, draft = tempfile.mkstemp(dir=folder)
        with open(fd, "wb") as file:
            file.write(os.fsencode(script))
        os.chmod(draft, 0o700)
        os.replace(draft, folder / name)
    return folder


@functools.cache
def _scripts() -> dict[str, str]:
    lines = ["#!/bin/sh"]
    if site.ENABLE_USER_SITE:
        lines.append(f"export PYTHONUSERBASE={shlex.quote(site.getuserbase())}")
    if CLIENT.parent not in {*_site_folders(), *_editable_roots()}:
        root = shlex.quote(str(CLIENT.parent))
        lines.append(f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{root}')
    python = "\n".join([*lines, f"exec {shlex.quote(sys.executable)}"])
    agent = "import sys; from sandbank_agent.cli import main; sys.exit(main())"
    return {
        "python3": f'{python} "$@"\n',
        "python": f'{python} "$@"\n',
        "sandbank-agent": f'{python} -P -c "{agent}" "$@"\n',
    }


def with_client(env: Mapping[str, str], launchers: Path) -> dict[str, str]:
    """Add the client to PYTHONPATH, so that even a virtual environment's Python can import it."""
    folders = filter(None, [env.get("PYTHONPATH"), str(launchers / LIBRARY)])
    return {**env, "PYTHONPATH": os.pathsep.join(folders)}


def installation() -> list[Path]:
    """The interpreter and its installed packages.

    A whole prefix is never included, since it may be a project's folder or `~/.local`.
    """
    prefixes = {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}
    prefixes |= {os.path.realpath(prefix) for prefix in prefixes}
    paths = [Path(prefix, part) for prefix in prefixes for part in INSTALLATION_PARTS]
    shared = [Path(prefix, "share") for prefix in prefixes if _is_environment(Path(prefix))]
    return [path for path in [*paths, *shared, *_site_folders()] if path.exists()]


def interpreter_links() -> Iterator[Path]:
    """Each link on the way from `sys.executable` to the real program."""
    path = Path(sys.executable)
    while path.is_symlink():
        yield path
        path = Path(os.path.normpath(path.parent / path.readlink()))


def sources() -> list[Path]:
    """The packages and modules of editable installs, without the projects around them."""
    found = [CLIENT, Path(__file__).parent]
    for root in _editable_roots():
        found += _importable(root, 0 if Path.home().is_relative_to(root) else NAMESPACE_DEPTH)
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # The import hooks that setuptools writes.
            for target in getattr(module, "MAPPING", {}).values():
                found += [Path(target), Path(f"{target}.py")]
    return [path for path in found if path.exists()]


@functools.cache
def _compile_once() -> None:
    """Compile the client and the keeper, since sandboxes cannot write their bytecode files."""
    if os.access(CLIENT, os.W_OK):
        compileall.compile_dir(CLIENT, quiet=2, optimize=0)
        compileall.compile_file(keeper.__file__, quiet=2, optimize=0)


def _site_folders() -> list[Path]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [Path(folder) for folder in [*site.getsitepackages(), *user] if os.path.isdir(folder)]


def _editable_roots() -> Iterator[Path]:
    for folder in _site_folders():
        for file in folder.glob("*.pth"):
            for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
                if line.strip() and os.path.isdir(root := folder / line.rstrip()):
                    yield Path(os.path.normpath(root))


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / sign) for sign in ("pyvenv.cfg", "conda-meta"))


def _importable(folder: Path, depth: int) -> Iterator[Path]:
    """Modules and packages in `folder`, and `depth` levels into what may be namespace packages."""
    for path in folder.iterdir() if os.access(folder, os.R_OK | os.X_OK) else ():
        if not path.name.partition(".")[0].isidentifier():
            continue
        if path.suffix in (".py", ".so") or os.path.exists(path / "__init__.py"):
            yield path
        elif depth and path.is_dir() and not (path.name in NOT_NAMESPACES or _is_environment(path)):
            yield from _importable(path, depth - 1)

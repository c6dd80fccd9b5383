"""Finding an ACP agent's program on this machine, and the key for its model."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from ...errors import SupervisorError
from ...sandboxes import Mount, Provider
from ...sandboxes.bubblewrap import SYSTEM
from ...sandboxes.host import HostProvider
from ...specs.agent import CommonOptions
from ...specs.coding_agents import RUNNER_RULES
from ...specs.secrets import MODEL_KEYS
from ..access import first_key_set, read_secret
from .presets import Preset

NODE_TIMEOUT = 10


class Installed(NamedTuple):
    """A program on this machine, and what a sandbox needs to run it."""

    path: Path
    node: Path | None
    """The Node.js on the user's PATH. None if it is a system program, which every sandbox has."""

    @property
    def mounts(self) -> list[Mount]:
        """npm may have put a package's dependencies anywhere in the outermost `node_modules`."""
        packages = [folder for folder in self.path.parents if folder.name == "node_modules"]
        paths = [packages[-1] if packages else self.path, self.node]
        return [Mount(path) for path in paths if path and not _is_system(path)]


def find_installed(program: str) -> Installed | None:
    """Find `program` on the user's PATH. A relative path belongs to the project, so gives None."""
    if ("/" in program and not os.path.isabs(program)) or not (found := shutil.which(program)):
        return None
    path = Path(found).resolve()
    return Installed(path, _node() if "node_modules" in path.parts or program == "node" else None)


def _node() -> Path | None:
    """Asks Node.js where it is, since what is on PATH may be a version manager's shim."""
    try:
        answer = subprocess.check_output(["node", "-p", "process.execPath"], timeout=NODE_TIMEOUT)
    except (OSError, subprocess.SubprocessError):
        return None
    path = Path(os.fsdecode(answer.strip()))
    return None if _is_system(path) else path


def _is_system(path: Path) -> bool:
    return any(path.is_relative_to(Path("/", folder)) for folder in SYSTEM)


class ModelChoice(NamedTuple):
    provider: str
    model: str | None
    key_variable: str


def choose_model(preset: Preset, work: CommonOptions) -> ModelChoice:
    """The provider that `model` names, or else the first one whose key is set."""
    providers, model = preset.providers, work.model
    if named := re.fullmatch(rf"({'|'.join(providers)})[:/](.+)", model or ""):
        providers, model = [named[1]], named[2]
    provider_of_key: dict[str, str] = {}
    for provider in providers:
        for name, service in MODEL_KEYS.items():
            if service.provider == provider.removesuffix("-chat"):
                provider_of_key.setdefault(name, provider)
    if key := first_key_set(provider_of_key, work.secrets):
        return ModelChoice(provider_of_key[key], model, key)
    names = " or ".join(provider_of_key)
    title = RUNNER_RULES[str(work.runner)].title
    raise SupervisorError(
        f"{title} needs an API key: set {names}. The key stays outside the sandbox"
    )


def check_preset(preset: Preset, work: CommonOptions, provider: Provider) -> None:
    """Raise a SupervisorError that says what to install or set."""
    read_secret(choose_model(preset, work).key_variable)
    may_bring_its_own = work.setup or "PATH" in work.env or not isinstance(provider, HostProvider)
    if not (may_bring_its_own or shutil.which(preset.program)):
        title = RUNNER_RULES[str(work.runner)].title
        raise SupervisorError(
            f"{title} is not installed. Install it with: {preset.install_command}"
        )

"""The options of `[prepare]`, which installs dependencies once for all agents."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from .agent import Mounts, Network, VariableName
from .base import Command, Seconds, Spec


def _input(pattern: str) -> str:
    path = PurePosixPath(pattern)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\n" in pattern:
        raise ValueError('expected a path or a pattern inside the folder, such as "uv.lock"')
    return str(path)


class PrepareSpec(Spec):
    """A command that runs once, in a sandbox of its own. Every agent gets what it made."""

    command: Command
    """A shell line that installs dependencies into the working folder, such as "npm ci"."""
    inputs: Sequence[Annotated[str, AfterValidator(_input)]] = ("**",)
    """The files, folders or patterns whose change makes the command run again. By default, all."""
    network: Network | None = None
    """The hosts that the command may reach, or true or false. Agents do not get this network."""
    env: Mapping[VariableName, str] = Field(default={}, repr=False)
    """Environment variables to set for the command."""
    pass_env: Sequence[VariableName] = ()
    """The names of variables to pass on from your environment. "NAME?" marks one as optional."""
    mounts: Mounts = ()
    """Files and folders of the host, visible read-only at the same absolute path."""
    timeout: Seconds = 1800
    """Seconds after which the command is killed, and the run fails."""

    def __init__(self, command: str, **options: Any) -> None:
        Spec.__init__(self, "prepare", command=command, **options)

"""What to start as an agent."""

import math
import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, get_args

from ..policy import Policy
from ..sandboxes import Mount, Needs, UnknownProvider
from ..sandboxes.provider import Capability
from ..sandboxes.registry import check_provider_name
from .claude_code import problem_of_runner
from .context_options import ContextOptions
from .tool_names import ALL_TOOLS, DEFAULT_TOOLS, SANDBOX_TOOLS
from .tool_options import ToolOptions

MAX_NAME = 500
"""Leaves room for a replica's number within the relay's 512 characters."""
MAX_MESSAGES = 10**9
NAME_RULE = f"1 to {MAX_NAME} characters, no control characters and no space at either end"
FOR_OUR_LOOP = ("context_options", "tool_options", "result_cache", "code_mode")
RESERVED_VARIABLES = frozenset(
    {
        "SANDBANK_ADMIN_TOKEN",
        "SANDBANK_AUTH_TOKEN",
        "SANDBANK_OWN_RELAY",
        "SANDBANK_RELAY_URL",
        "SANDBANK_REPLICA",
        "SANDBANK_REPLICAS",
        "SANDBANK_SANDBOX_NAME",
        "SANDBANK_SESSION_ID",
        "SANDBANK_VIEWER_TOKEN",
        "SANDBANK_WORKSPACE_URL",
        "SANDBANK_WS_URL",
    }
)


@dataclass(frozen=True)
class AgentSpec:
    """One agent, or several replicas of it. docs/supervisor.md describes each field.

    A value that cannot work raises ValueError here, before anything has started.
    """

    name: str
    command: str | None = None
    _: KW_ONLY
    runner: str | None = None
    model: str | None = None
    prompt: str | None = None
    system_prompt: str | None = None
    tools: Sequence[str] | None = None
    max_steps: int = 50
    policy: Policy | None = None
    context_options: ContextOptions | None = None
    tool_options: Mapping[str, ToolOptions] | None = None
    result_cache: bool = False
    code_mode: bool = False

    files: str | os.PathLike[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    pass_env: Sequence[str] = ()
    mounts: Sequence[str | os.PathLike[str] | Mount] = ()
    setup: str | None = None
    network: bool | None = None
    replicas: int | None = None
    restarts: int = 0
    timeout: float | None = None
    daemon: bool = False
    max_messages: int | None = None

    providers: Sequence[str] | None = None
    capabilities: Sequence[str] = ()
    programs: Sequence[str] = ()
    image: str | Mapping[str, str] | None = None
    resources: Mapping[str, float] | None = None
    region: str | None = None
    volumes: Mapping[str, str] | None = None
    user: str | None = None
    auto_destroy_minutes: float | None = None

    def __post_init__(self) -> None:
        if problem := (
            self._problem()
            or self._problem_of_work()
            or self._problem_of_options()
            or self._problem_of_place()
        ):
            raise ValueError(f"agent {self.name!r}: {problem}")

    def _problem(self) -> str | None:
        if not is_name(self.name):
            return f"a name has {NAME_RULE}"
        if self.name == "orchestrator":
            return "that name is the session's own; choose another"
        if self.setup and not _is_shell_line(self.setup):
            return f"`setup` must be a shell line, not {self.setup!r}"
        if self.files is not None and not os.path.isdir(self.files):
            return f"`files` must be a folder, and {os.path.abspath(self.files)} is none"
        for key in ("pass_env", "mounts"):
            if isinstance(value := getattr(self, key), str | os.PathLike):
                return f"`{key}` must be a list, such as [{str(value)!r}]"
        if reserved := RESERVED_VARIABLES.intersection([*self.env, *self.pass_env]):
            return f"{min(reserved)} is the supervisor's own; leave it out of `env` and `pass_env`"
        if self.replicas is not None and not is_count(self.replicas, least=1):
            return f"`replicas` must be a whole number from 1, not {self.replicas!r}"
        if not is_count(self.restarts, least=0):
            return f"`restarts` must be a whole number from 0, not {self.restarts!r}"
        if self.max_messages is not None and not (
            is_count(self.max_messages, least=0) and self.max_messages <= MAX_MESSAGES
        ):
            return (
                f"`max_messages` must be a whole number from 0 to {MAX_MESSAGES:,}, "
                f"not {self.max_messages!r}"
            )
        if self.timeout is not None and not is_duration(self.timeout):
            return f"`timeout` must be a number of seconds above 0, not {self.timeout!r}"
        return None

    def _problem_of_work(self) -> str | None:
        kind = "model" if self.runner is None else "runner"
        has_model = getattr(self, kind) is not None
        if self.command is not None and has_model:
            return f"give it a `command` or a `{kind}`, not both"
        if self.command is None and not has_model:
            return "it needs a `command`, or a `model` and a `prompt`"
        if not has_model and not _is_shell_line(self.command):
            return f"`command` must be a shell line, not {self.command!r}"
        for key in ("model", "prompt", "system_prompt"):
            value = getattr(self, key)
            if value is not None and not (isinstance(value, str) and value.strip()):
                return f"`{key}` must be a text that is not empty"
        if not has_model and self.system_prompt is not None:
            return "`system_prompt` is for a `model`; a `command` has no use for it"
        if has_model and self.prompt is None:
            return f"a `{kind}` needs a `prompt` that says what to do"
        if has_model and self.restarts:
            return "`restarts` is for a `command`; a model's failed requests are retried anyway"
        if not is_count(self.max_steps, least=1):
            return f"`max_steps` must be a whole number from 1, not {self.max_steps!r}"
        if not isinstance(self.policy, Policy | None):
            return "`policy` must be a Policy"
        if self.tools is not None and (problem := problem_of_tools(self.tools)):
            return problem
        if self.runner is None:
            return None
        if given := [key for key in FOR_OUR_LOOP if getattr(self, key)]:
            return f"`{given[0]}` is for a model agent; Claude Code has its own tools and context"
        return problem_of_runner(self.runner, self.model, self.tools or (), self.policy)

    def _problem_of_place(self) -> str | None:
        for key in ("providers", "capabilities", "programs"):
            if (value := getattr(self, key)) is not None and not is_names(value):
                return f"`{key}` must be a list of names"
        if self.providers is not None and not self.providers:
            return "`providers` cannot be empty; leave it out for the session's own"
        known = get_args(Capability)
        if unknown := [name for name in self.capabilities if name not in known]:
            return f"there is no capability {unknown[0]!r}; there are {', '.join(known)}"
        images = self.image if isinstance(self.image, Mapping) else {}
        if not isinstance(self.image, str | Mapping | None) or not is_names([*images.values()]):
            return '`image` must be a name, or one for each provider: { docker = "python:3.12" }'
        if not all(map(is_duration, (self.resources or {}).values())):
            return "each of `resources` must be a number above 0"
        try:
            for name in (*(self.providers or ()), *images):
                check_provider_name(name)
        except UnknownProvider as error:
            return str(error)
        return None

    def _problem_of_options(self) -> str | None:
        if not isinstance(self.context_options, ContextOptions | None):
            return "`context_options` must be a ContextOptions"
        if self.context_options and not isinstance(
            self.context_options.summarizer_model, str | None
        ):
            return "`summarizer_model` must be a model's name"
        if not isinstance(self.tool_options, Mapping | None):
            return "`tool_options` must map a tool's name to a ToolOptions"
        for name, options in (self.tool_options or {}).items():
            if name not in SANDBOX_TOOLS:
                return f"`tool_options` is for {', '.join(SANDBOX_TOOLS)}, not {name!r}"
            if not isinstance(options, ToolOptions):
                return f"the `tool_options` of {name} must be a ToolOptions"
            if options.allowed_paths is not None or options.needs_approval:
                return (
                    f"set the paths and approvals of {name} in `policy`, which binds children too"
                )
        return None


def problem_of_tools(tools: Sequence[str]) -> str | None:
    if not is_names(tools):
        return 'tools are a list of names, such as ["Read"]'
    if unknown := [name for name in tools if name not in ALL_TOOLS]:
        return f"there is no tool {unknown[0][:100]!r}; the tools are {', '.join(ALL_TOOLS)}"
    return None


def tools_of(spec: AgentSpec) -> tuple[str, ...]:
    """What a model may call, and what any agent may pass on to its children."""
    names = dict.fromkeys(DEFAULT_TOOLS if spec.tools is None else spec.tools)
    return tuple(filter((spec.policy or Policy()).allows_tool, names))


def members(spec: AgentSpec) -> dict[str, dict[str, str]]:
    """The name of each agent that `spec` stands for, and the variables that tell it which it is."""
    if spec.replicas is None:
        return {spec.name: {}}
    return {
        f"{spec.name}-{n}": {"SANDBANK_REPLICA": str(n), "SANDBANK_REPLICAS": str(spec.replicas)}
        for n in range(1, spec.replicas + 1)
    }


def needs_of(spec: AgentSpec, *, isolated: bool = False) -> Needs:
    return Needs(
        providers=spec.providers,
        capabilities=[*spec.capabilities, *(["exec.stream"] if spec.runner else [])],
        programs=spec.programs,
        isolated=isolated,
        options=_sandbox_options(spec),
    )


def _sandbox_options(spec: AgentSpec) -> dict[str, Any]:
    """The keywords of `Provider.create`, but for the working folder."""
    return {
        # Output that sits in Python's buffer would be missing from a killed agent's summary.
        "env": {"PYTHONUNBUFFERED": "1", **passed_variables(spec.pass_env), **spec.env},
        "mounts": [as_mount(mount) for mount in spec.mounts],
        "network": spec.network,
        "image": spec.image,
        "resources": spec.resources,
        "region": spec.region,
        "volumes": spec.volumes,
        "user": spec.user,
        "auto_destroy_minutes": spec.auto_destroy_minutes,
    }


def passed_variables(names: Sequence[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def as_mount(mount: str | os.PathLike[str] | Mount) -> Mount:
    """A bare path asks to be readable, which a provider that isolates nothing can grant too."""
    return mount if isinstance(mount, Mount) else Mount(Path(mount).absolute(), must_protect=False)


def is_count(value: object, *, least: int) -> bool:
    return type(value) is int and value >= least


def is_duration(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def is_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def is_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and 0 < len(name) <= MAX_NAME
        and name == name.strip()
        and not any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    )


def _is_shell_line(line: object) -> bool:
    return isinstance(line, str) and bool(line.strip()) and "\0" not in line

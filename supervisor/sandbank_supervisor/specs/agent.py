"""The options of an agent."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from ..policy import Policy
from ..sandboxes import Mount, Needs
from ..sandboxes.gateway import AllowList
from ..sandboxes.registry import check_provider_name
from ..sandboxes.sandbox import Capability
from .base import (
    NAME_RULE,
    Command,
    Folder,
    HostPath,
    Minutes,
    Providers,
    Seconds,
    ShellLine,
    Spec,
    Text,
    check_path,
    expand_variables,
    expect,
    is_name,
    team_folder,
)
from .coding_agents import RUNNER_RULES
from .models import ModelOption, ModelSettings
from .own_tools import (
    McpServer,
    McpServers,
    ToolEntries,
    ToolEntry,
    name_of_tool,
    server_of,
    with_servers,
)
from .results import OutputType, ResultSchema
from .secrets import Secret, SecretOption, check_variables, name_of
from .tools import ALL_TOOLS, DEFAULT_TOOLS, SANDBOX_TOOLS, ToolOptions

DEFAULT_MAX_STEPS = 1000
"""So many that the budget, and not this, ends an agent whose model has a price."""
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

_Marker = TypeVar("_Marker")


@dataclass(frozen=True)
class Inherited:
    """Marks an option that a sub-agent takes from its parent, unless its type sets the option."""

    combine: Callable[[Any, Any], Any] = lambda own, parents: own
    """Makes the child's value from its type's and its parent's, when the type does set it."""
    excess: Callable[[Any, Any], Iterable[str]] = lambda own, parents: ()
    """Names what the type asks for that the parent lacks. If there is any, the Task is refused."""


class ModelOnly:
    """Marks an option of our own model loop, which an agent with a `runner` cannot have."""


def _narrow_policy(own: Policy, parents: Policy | None) -> Policy:
    return parents.narrow(own) if parents else own


def _merge_tables(own: Mapping[str, Any], parents: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return {**(parents or {}), **own}


def _excess_network(own: bool | Sequence[str], parents: bool | Sequence[str] | None) -> list[str]:
    if not own or parents is True:
        return []
    if own is True:
        return ["true"]
    allowed = AllowList(parents or ())
    return [str(entry) for entry in AllowList(own).entries if not allowed.includes(entry)]


def _excess_secrets(own: Sequence[Secret], parents: Sequence[Secret]) -> list[str]:
    """A secret's table must equal the parent's, or the child could send the key elsewhere."""
    return [name_of(secret) for secret in own if secret not in parents]


def _excess_servers(own: Mapping[str, McpServer], parents: Mapping[str, McpServer]) -> list[str]:
    return [name for name, server in own.items() if parents.get(name) != server]


def _excess_names(own: Sequence[str], parents: Sequence[str]) -> list[str]:
    held = _plain_names(parents)
    return [name for name in _plain_names(own) if name not in held]


def _plain_names(pass_env: Sequence[str]) -> list[str]:
    """The names without the `?` that marks a variable as optional."""
    return [name.removesuffix("?") for name in pass_env]


def _excess_mounts(own: Sequence[Any], parents: Sequence[Any]) -> list[str]:
    # Links are resolved, because a link in a mounted folder may lead out of it.
    held = [Path(as_mount(mount).source).resolve() for mount in parents]
    wanted = [Path(as_mount(mount).source) for mount in own]
    return [str(path) for path in wanted if not any(map(path.resolve().is_relative_to, held))]


def _agent_name(name: str) -> str:
    if not is_name(name):
        raise ValueError(f"a name has {NAME_RULE}")
    if name == "orchestrator":
        raise ValueError("that name is reserved: choose another name")
    return name


def _runner_name(name: str) -> str:
    if name not in RUNNER_RULES:
        raise ValueError(f"there is no runner {name!r}; the runners are: {', '.join(RUNNER_RULES)}")
    return name


def _variable_name(name: str) -> str:
    if name.removesuffix("?") in RESERVED_VARIABLES:
        raise ValueError(
            f"{name} is set only by the supervisor: leave it out of `env` and `pass_env`"
        )
    return name


def _mount(entry: object, info: ValidationInfo) -> Any:
    """In a team file, expands variables. An entry that comes out empty is dropped later."""
    if not (folder := team_folder(info)):
        return entry if isinstance(entry, Mount) else check_path(entry)
    if not (expanded := expand_variables(str(check_path(entry)))):
        return ""
    path = os.path.abspath(folder / os.path.expanduser(expanded))
    if not os.path.exists(path):
        raise ValueError(f"there is nothing at {path}")
    return path


def _drop_empty_mounts(mounts: Sequence[Any], info: ValidationInfo) -> Sequence[Any]:
    return [mount for mount in mounts if mount] if team_folder(info) else mounts


def _network(value: bool | Sequence[str]) -> bool | Sequence[str]:
    """An empty list allows nothing, which is what `false` says."""
    if isinstance(value, bool):
        return value
    return [str(entry) for entry in AllowList(value).entries] or False


def _image(image: str | Mapping[str, str]) -> str | Mapping[str, str]:
    for provider in () if isinstance(image, str) else image:
        check_provider_name(provider)
    return image


AgentName = Annotated[str, AfterValidator(_agent_name)]
MessageCount = Annotated[int, Field(ge=0, le=10**9)]
_RunnerName = Annotated[
    str, AfterValidator(_runner_name), WithJsonSchema({"enum": [*RUNNER_RULES]})
]
Network = Annotated[
    bool | Sequence[str],
    expect('true or false, or a list of hosts such as ["pypi.org"]'),
    AfterValidator(_network),
]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Mounts = Annotated[
    Sequence[Annotated[Any, PlainValidator(_mount, json_schema_input_type=str)]],
    AfterValidator(_drop_empty_mounts),
]
Resources = Mapping[str, Annotated[float, Field(gt=0)]]
Image = Annotated[
    str | Mapping[str, str],
    expect('a name, or one for each provider: { docker = "python:3.12" }'),
    AfterValidator(_image),
]


class ContextOptions(BaseModel):
    """What goes into a model's prompt, and how its context window is kept from filling up."""

    model_config = Spec.model_config

    global_path: HostPath | None = None
    """A file on the host whose instructions come before the project's."""
    max_bytes: int = Field(default=32768, ge=0, le=1 << 20)
    """The most bytes of all instruction files together. The last files are cut first."""
    environment: Mapping[str, str] = {}
    """More fields for the prompt's `<environment_context>`."""
    skill_paths: Sequence[str] | None = None
    """Folders of skills: relative ones in the sandbox, absolute ones on the host."""
    prompt_cache: bool = True
    """Whether to ask for prompt caching, from providers that must be asked."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The size of the context window, where the model's own is unknown or too large."""
    compaction_threshold: float = Field(default=0.85, gt=0, le=1)
    """The share of `max_tokens` at which the conversation is summarised."""
    protect_recent_messages: int = Field(default=10, ge=1)
    """How many recent messages a summary leaves whole."""
    summarizer_model: Any = None
    """The model that writes summaries. By default, the agent's own."""
    prune: bool = False
    """Whether to clear old tool results from the conversation."""
    target_tokens: int = Field(default=40_000, ge=0)
    """How many tokens of recent history pruning leaves whole."""


class CommonOptions(Spec):
    """The options that both an agent and a type of sub-agent have."""

    command: Command | None = None
    """A shell line to run in the agent's working folder, in place of a model."""
    model: ModelOption | None = None
    """The model that does the work: any pydantic-ai model name, or in Python a model object."""
    model_settings: Annotated[ModelSettings, ModelOnly()] = Field(default={}, repr=False)
    """pydantic-ai's settings for the model, such as temperature, thinking and max_tokens."""
    runner: _RunnerName | None = None
    """A ready-made agent program that does the work, such as "claude-code" or "codex"."""
    asks_permission: bool = False
    """For the runner "acp": set this if the agent asks for permission before it uses a tool."""
    system_prompt: Text | None = None
    """The model's standing instructions."""
    tools: ToolEntries | None = None
    """The tools that a model may call, and that any agent may pass on to a Task."""
    mcp_servers: Annotated[McpServers, Inherited(excess=_excess_servers), ModelOnly()] = Field(
        default={}
    )
    """MCP servers, by name. The model gets all their tools, unless `tools` picks some."""
    max_steps: int = Field(default=DEFAULT_MAX_STEPS, ge=1)
    """The most requests that the model may make."""
    policy: Annotated[Policy | None, Inherited(combine=_narrow_policy)] = None
    """What the model's tools may do, and which calls need approval. Sub-agents inherit it."""
    context_options: Annotated[ContextOptions | None, Inherited(), ModelOnly()] = None
    """What goes into the model's prompt, and how its context window is managed."""
    tool_options: Annotated[
        Mapping[str, ToolOptions] | None, Inherited(combine=_merge_tables), ModelOnly()
    ] = None
    """Settings for each tool, by the tool's name."""
    result_cache: Annotated[bool, Inherited(), ModelOnly()] = False
    """Whether a repeated call of a read-only tool is answered from a cache."""
    code_mode: Annotated[bool, Inherited(), ModelOnly()] = False
    """Whether the model may call its tools from a Python script."""

    setup: ShellLine | None = None
    """A shell line that runs in the sandbox before the agent starts."""
    check: Command | None = None
    """A shell line that must pass in the agent's sandbox, or the agent does not succeed."""
    artifacts: Sequence[Text] = ()
    """Globs of files in the working folder to keep at the end, even if git ignores them."""
    result_schema: ResultSchema | None = None
    """A JSON Schema that the agent's result must fit."""
    output_type: OutputType = None
    """In Python, a type that the result must fit, such as a pydantic model."""
    timeout: Seconds | None = None
    """The time limit for all attempts together. The agent is then killed, and ends as `failure`."""
    max_messages: Annotated[MessageCount | None, Inherited()] = None
    """How many messages, questions and broadcasts the agent may send. Further sends are refused."""
    env: Annotated[Mapping[VariableName, str], Inherited()] = Field(default={}, repr=False)
    """Environment variables to set. The values are used exactly as they are written."""
    pass_env: Annotated[Sequence[VariableName], Inherited(excess=_excess_names)] = ()
    """The names of variables to pass on from your environment. "NAME?" marks one as optional."""
    mounts: Annotated[Mounts, Inherited(excess=_excess_mounts)] = ()
    """Files and folders of the host, visible read-only at the same absolute path."""
    network: Annotated[Network | None, Inherited(excess=_excess_network)] = None
    """The hosts that the sandbox may reach, or true or false. The provider sets the default."""
    secrets: Annotated[Sequence[SecretOption], Inherited(excess=_excess_secrets)] = ()
    """API keys that the sandbox can use but cannot read, such as "OPENAI_API_KEY"."""
    services: Annotated[Sequence[str], Inherited(excess=_excess_names)] = ()
    """The services that are ready before the agent starts, and appear on its loopback."""

    providers: Annotated[Providers | None, Inherited()] = None
    """The sandbox providers to try, in place of the session's list."""
    capabilities: Sequence[Capability] = ()
    """Capabilities that the provider must have."""
    programs: Sequence[str] = ()
    """Programs that the sandbox must have. They are looked for before any agent starts."""
    image: Annotated[Image | None, Inherited()] = None
    """The sandbox's image: one name, or a table with a name for each provider."""
    resources: Annotated[Resources | None, Inherited()] = None
    """The sandbox's size, such as { cpu = 2, memory_mb = 1024 }."""

    @classmethod
    def marked(cls, marker: type[_Marker]) -> dict[str, _Marker]:
        """The fields that carry a marker of this class, each with its marker."""
        return {
            key: each
            for key, field in cls.model_fields.items()
            for each in field.metadata
            if isinstance(each, marker)
        }

    @property
    def is_plain_command(self) -> bool:
        """Whether the work is a shell line alone, with no model that the supervisor knows of."""
        return bool(self.command and not self.runner)

    @property
    def schema_of_result(self) -> Mapping[str, Any] | None:
        if self.output_type is None:
            return self.result_schema
        return TypeAdapter(self.output_type).json_schema()

    @field_validator("context_options")
    @classmethod
    def _check_context_options(cls, options: ContextOptions | None) -> ContextOptions | None:
        if options and not isinstance(options.summarizer_model, str | None):
            raise ValueError("`summarizer_model` must be a model's name")
        return options

    @field_validator("tool_options")
    @classmethod
    def _check_tool_options(cls, by_tool: Mapping[str, ToolOptions] | None) -> object:
        for name, options in (by_tool or {}).items():
            if name not in SANDBOX_TOOLS:
                raise ValueError(f"options can be set for {', '.join(SANDBOX_TOOLS)}, not {name!r}")
            if options.allowed_paths is not None or options.needs_approval:
                raise ValueError(
                    f"set the paths and approvals of {name} in `policy`, which sub-agents inherit"
                )
        return by_tool

    @model_validator(mode="after")
    def _check_secrets(self) -> Self:
        check_variables(self.secrets, list(self.env), _plain_names(self.pass_env))
        return self

    @model_validator(mode="after")
    def _check_kind_of_work(self) -> Self:
        if self.runner and RUNNER_RULES[self.runner].takes_command:
            if not self.command:
                raise ValueError(f"the runner {self.runner!r} needs the `command` that starts it")
        elif self.command and (self.runner or self.model):
            other = "runner" if self.runner else "model"
            raise ValueError(f"give a `command` or a `{other}`, not both")
        if self.asks_permission and self.runner != "acp":
            raise ValueError('`asks_permission` is only for the runner "acp", so leave it out')
        if self.result_schema is not None and self.output_type is not None:
            raise ValueError("give a `result_schema` or an `output_type`, not both")
        if self.is_plain_command and self.system_prompt:
            raise ValueError("`system_prompt` is for a `model`, so remove it from this `command`")
        if self.is_plain_command and self.model_settings:
            raise ValueError("`model_settings` is for a `model`, so remove it from this `command`")
        if self.runner:
            if given := [key for key in self.marked(ModelOnly) if getattr(self, key)]:
                raise ValueError(f"`{given[0]}` is for a model agent, and not for a `runner`")
            if not isinstance(self.model, str | None):
                raise ValueError("a `runner` takes the name of a model, not a model object")
            names = None if self.tools is None else list(map(name_of_tool, self.tools))
            RUNNER_RULES[self.runner].check_options(
                self.model, names, self.policy, self.asks_permission
            )
        return self


class AgentOptions(CommonOptions):
    """One agent, or several replicas of it."""

    prompt: Text | None = None
    """What to do. A model needs a prompt, and a `command` gets it on standard input."""
    replicas: int | None = Field(default=None, ge=1)
    """Starts this many agents, NAME-1 to NAME-N, with SANDBANK_REPLICA and SANDBANK_REPLICAS."""
    restarts: int = Field(default=0, ge=0)
    """How often to start a `command` again after a crash, with its inbox intact."""
    after: Sequence[str] = ()
    """Agents that must succeed before this agent starts. This agent gets their merged work."""
    daemon: bool = False
    """If true, the run does not wait for the agent, and its result does not count."""
    region: Annotated[str | None, Inherited()] = None
    """The cloud region in which the sandbox is made."""
    volumes: Annotated[Mapping[str, str] | None, Inherited()] = None
    """The provider's volumes to attach to the sandbox."""
    user: Annotated[str | None, Inherited()] = None
    """The user as whom commands run in the sandbox."""
    auto_destroy_minutes: Annotated[Minutes | None, Inherited()] = None
    """Minutes after which the sandbox is destroyed, whatever it is doing."""

    @model_validator(mode="after")
    def _check_servers_exist(self) -> Self:
        for tool in self.tools or ():
            if (server := server_of(tool)) and server not in self.mcp_servers:
                raise ValueError(f"`tools` has {tool}, but `mcp_servers` has no {server!r}")
        return self

    @model_validator(mode="after")
    def _check_work_is_complete(self) -> Self:
        if self.is_plain_command:
            return self
        if not (self.runner or self.model):
            raise ValueError("an agent needs a `command`, or a `model` and a `prompt`")
        if self.prompt is None:
            kind = "runner" if self.runner else "model"
            raise ValueError(f"a `{kind}` needs a `prompt` that says what to do")
        if self.restarts:
            raise ValueError(
                "`restarts` is for a `command`. A model's failed requests are retried without it"
            )
        return self


class AgentSpec(AgentOptions):
    """An agent to start. The constructor raises ValueError for an invalid option."""

    name: AgentName
    """1 to 500 characters, unique in the session."""
    files: Folder | None = None
    """A folder whose private copy is the agent's working folder."""

    def __init__(self, name: str, command: str | None = None, **options: Any) -> None:
        Spec.__init__(self, f"agent {name!r}", name=name, command=command, **options)

    def replace(self, **changes: Any) -> "AgentSpec":
        """A copy with these fields changed, and checked again."""
        return AgentSpec(**self.given() | changes)


def tools_of(spec: AgentSpec) -> tuple[str, ...]:
    """The built-in tools that the agent's model may call, or that it may pass on to a Task."""
    entries = DEFAULT_TOOLS if spec.tools is None else spec.tools
    names = dict.fromkeys(each for each in entries if each in ALL_TOOLS)
    return tuple(filter((spec.policy or Policy()).allows_tool, names))


def own_tools_of(spec: CommonOptions) -> list[ToolEntry]:
    """The user's own tools. The policy applies to them later, when all their names are known."""
    own = (each for each in spec.tools or () if each not in ALL_TOOLS)
    return with_servers(own, spec.mcp_servers)


def members(spec: AgentSpec) -> dict[str, dict[str, str]]:
    """The name of each agent that `spec` starts, with the variables that a replica gets."""
    if spec.replicas is None:
        return {spec.name: {}}
    return {
        f"{spec.name}-{n}": {"SANDBANK_REPLICA": str(n), "SANDBANK_REPLICAS": str(spec.replicas)}
        for n in range(1, spec.replicas + 1)
    }


def needs_of(spec: AgentSpec, *, isolated: bool = False) -> Needs:
    """What the agent asks of a sandbox provider."""
    has_programs = any(server.command for server in spec.mcp_servers.values())
    return Needs(
        providers=spec.providers,
        capabilities=[
            *spec.capabilities,
            *(["exec.stream"] if spec.runner or spec.secrets or has_programs else []),
            *(["port.forward"] if spec.services else []),
        ],
        programs=spec.programs,
        isolated=isolated,
        options={
            "env": environment_of(spec),
            "mounts": [as_mount(mount) for mount in spec.mounts],
            "network": spec.network,
            "image": spec.image,
            "resources": spec.resources,
            "region": spec.region,
            "volumes": spec.volumes,
            "user": spec.user,
            "auto_destroy_minutes": spec.auto_destroy_minutes,
            "runner": spec.runner,
        },
    )


class _HasVariables(Protocol):
    @property
    def env(self) -> Mapping[str, str]: ...
    @property
    def pass_env(self) -> Sequence[str]: ...


def variables_of(spec: _HasVariables) -> dict[str, str]:
    """The variables that the user has asked for, with `pass_env` and `env`."""
    passed = {name: os.environ[name] for name in _plain_names(spec.pass_env) if name in os.environ}
    return {**passed, **spec.env}


def environment_of(spec: _HasVariables) -> dict[str, str]:
    """The `env` of a sandbox. Output in Python's buffer would be lost if the process is killed."""
    return {"PYTHONUNBUFFERED": "1", **variables_of(spec)}


def as_mount(mount: str | os.PathLike[str] | Mount) -> Mount:
    """A plain path only has to be readable, so it works with the provider `local` too."""
    return mount if isinstance(mount, Mount) else Mount(Path(mount).absolute(), must_protect=False)

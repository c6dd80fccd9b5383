"""The types that Task can start, and what a child of a given parent gets."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import TaskRefused
from ..policy import Policy
from ..sandboxes import Mount
from .agent import FOR_OUR_LOOP, AgentSpec, as_mount, problem_of_tools, tools_of
from .claude_code import CLI_NAMES
from .context_options import ContextOptions
from .task import TaskRequest
from .tool_names import ALL_TOOLS, DEFAULT_TOOLS
from .tool_options import ToolOptions

UNNAMED = "task"
"""What a child is called that has no type."""
TYPE_RULE = "a type's name has 1 to 64 letters, digits, '-' or '_'"
_FOR_ANY_SANDBOX = (
    "providers",
    "image",
    "resources",
    "region",
    "volumes",
    "user",
    "auto_destroy_minutes",
)


def is_type_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name))


@dataclass(frozen=True, kw_only=True)
class SubagentType:
    """What is None comes from the parent. docs/task.md describes each field.

    A value that cannot work raises ValueError here.
    """

    description: str = ""
    command: str | None = None
    runner: str | None = None
    model: str | None = None
    system_prompt: str | None = None
    tools: Sequence[str] | None = None
    additional_tools: Sequence[str] = ()
    max_steps: int = AgentSpec.max_steps
    policy: Policy | None = None
    context_options: ContextOptions | None = None
    tool_options: Mapping[str, ToolOptions] | None = None
    result_cache: bool | None = None
    code_mode: bool | None = None
    timeout: float = 3600
    setup: str | None = None
    max_messages: int | None = None
    network: bool | None = None
    mounts: Sequence[str | os.PathLike[str] | Mount] | None = None
    env: Mapping[str, str] | None = field(default=None, repr=False)
    pass_env: Sequence[str] | None = None
    providers: Sequence[str] | None = None
    capabilities: Sequence[str] = ()
    programs: Sequence[str] = ()
    image: str | Mapping[str, str] | None = None
    resources: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if problem := problem_of_tools(self.additional_tools):
            raise ValueError(problem)
        if not isinstance(self.description, str):
            raise ValueError("`description` must be a text")
        inherited: dict[str, Any] = {} if self.command is not None else {"model": "the parent's"}
        try:
            AgentSpec(UNNAMED, prompt="a task", **(inherited | _given(self)))
        except ValueError as error:
            raise ValueError(str(error).removeprefix(f"agent {UNNAMED!r}: ")) from None


def _given(kind: SubagentType) -> dict[str, Any]:
    """The fields of `AgentSpec` that the type sets."""
    names = {each.name for each in dataclasses.fields(AgentSpec)}
    return {key: value for key, value in vars(kind).items() if key in names and value is not None}


def type_for(request: TaskRequest, types: Mapping[str, SubagentType]) -> SubagentType:
    name = request.subagent_type
    if name is None:
        return SubagentType()
    if name in types:
        return types[name]
    if request.system_prompt is None and request.tools is None:
        raise TaskRefused(
            f"there is no subagent_type {name[:100]!r}; the types are: "
            f"{', '.join(types) or 'none'}. For a new one, give `system_prompt` or `tools`"
        )
    if not is_type_name(name):
        raise TaskRefused(TYPE_RULE)
    return SubagentType()


def child_spec(
    request: TaskRequest, kind: SubagentType, parent: AgentSpec | None, **own: Any
) -> AgentSpec:
    """Without a `parent` the orchestrator asks: it may pass on anything, and add its `own`."""
    fields = _given(kind) | own
    if parent:
        _refuse_more(kind, parent)
        keys = ("network", "mounts", "env", "pass_env", "max_messages", *_FOR_ANY_SANDBOX)
        fields = {
            key: getattr(parent, key) for key in (*keys, "result_cache", "code_mode")
        } | fields
        fields["tool_options"] = {**(parent.tool_options or {}), **(kind.tool_options or {})}
        if context := parent.context_options:
            # The size of a window belongs to a model.
            same = kind.model in (None, parent.model)
            fields.setdefault(
                "context_options", context.model_copy(update={} if same else {"max_tokens": None})
            )
        if kind.command is None and kind.model is None and kind.runner in (None, parent.runner):
            fields |= {"runner": parent.runner, "model": parent.model}
        if fields.get("runner"):
            fields = {key: value for key, value in fields.items() if key not in FOR_OUR_LOOP}
        if parent.policy:
            fields["policy"] = parent.policy.narrow(kind.policy)
    if kind.command is None and not (fields.get("model") or fields.get("runner")):
        raise TaskRefused(
            "there is no model to inherit: name a subagent_type that has a `model` or a `command`"
        )
    if request.system_prompt:
        fields["system_prompt"] = request.system_prompt
    fields["tools"] = _tools(request, kind, parent, fields.get("runner"))
    try:
        return AgentSpec(UNNAMED, prompt=request.prompt, **fields)
    except ValueError as error:
        raise TaskRefused(str(error).removeprefix(f"agent {UNNAMED!r}: ")) from None


def _tools(
    request: TaskRequest, kind: SubagentType, parent: AgentSpec | None, runner: str | None
) -> list[str]:
    available = tools_of(parent) if parent else ALL_TOOLS
    if runner:
        available = tuple(name for name in available if name in CLI_NAMES)
    if request.tools is not None:
        if lacking := [name for name in request.tools if name not in available]:
            raise TaskRefused(
                f"the tool {lacking[0][:100]!r} cannot be passed on; "
                f"these can: {', '.join(available)}"
            )
        wanted = request.tools
    elif kind.tools is not None:
        wanted = kind.tools
    else:
        wanted = available if parent else DEFAULT_TOOLS
    return [name for name in (*wanted, *kind.additional_tools) if name in available]


def _refuse_more(kind: SubagentType, parent: AgentSpec) -> None:
    more = ["`network = true`"] if kind.network and not parent.network else []
    more += [f"{name} in `pass_env`" for name in kind.pass_env or () if name not in parent.pass_env]
    held = [as_mount(mount) for mount in parent.mounts]
    for mount in map(as_mount, kind.mounts or ()):
        # A link in a mounted folder may lead out of it.
        source = Path(mount.source).resolve()
        if not any(source.is_relative_to(Path(each.source).resolve()) for each in held):
            more.append(f"{mount.source} in `mounts`")
    if more:
        raise TaskRefused(
            f"this type has {more[0]}, which its parent lacks and so cannot pass on: "
            "give it to the parent too"
        )

"""The types of sub-agent that Task can start, and how a child's spec comes from its parent's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, model_validator

from ..disk import read_regular_file
from ..errors import TaskRefused
from .agent import (
    AgentSpec,
    CommonOptions,
    Inherited,
    ModelOnly,
    own_tools_of,
    tools_of,
)
from .base import Seconds, plain_errors
from .coding_agents import TOOLS as CODING_AGENT_TOOLS
from .own_tools import (
    EVERY_TOOL,
    PythonTool,
    ToolEntries,
    ToolEntry,
    name_of_tool,
    passed_on,
    server_of,
    with_servers,
)
from .task import TaskRequest
from .tools import ALL_TOOLS, DEFAULT_TOOLS

UNNAMED = "task"
"""The name of a child that has no type, before its number."""
DEFAULT_TASK_TIMEOUT = 3600
MAX_PROFILES_BYTES = 1024 * 1024

_PROFILE_KEYS = {
    "description": "description",
    "systemPrompt": "system_prompt",
    "tools": "tools",
    "additionalTools": "additional_tools",
    "model": "model",
    "maxSteps": "max_steps",
}
_PROFILES_SHAPE = '{"subagentTypes": {NAME: {"systemPrompt": ..., "tools": [...]}}}'


def _type_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise ValueError("a type's name has 1 to 64 letters, digits, '-' or '_'")
    return name


TypeName = Annotated[str, AfterValidator(_type_name)]


class SubagentType(CommonOptions):
    """A type of sub-agent that Task can start. Most options default to the parent's."""

    description: str = ""
    """Tells a model when to use this type."""
    additional_tools: ToolEntries = ()
    """Tools to add to `tools`, or to the tools that the Task call names."""
    timeout: Seconds | None = DEFAULT_TASK_TIMEOUT
    """The sub-agent's time limit. Time spent queuing before it starts does not count."""

    @model_validator(mode="before")
    @classmethod
    def _none_means_inherit(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        inherited = cls.marked(Inherited)
        return {key: v for key, v in values.items() if v is not None or key not in inherited}


def type_for(request: TaskRequest, types: Mapping[str, SubagentType]) -> SubagentType:
    """The type that a Task names. With its own system prompt or tools, any name will do."""
    name = request.subagent_type
    if name is None:
        return SubagentType()
    if name in types:
        return types[name]
    if request.system_prompt is None and request.tools is None:
        raise TaskRefused(
            f"there is no subagent_type {name[:100]!r}; the types are: "
            f"{', '.join(types) or 'none'}. For a new type, give `system_prompt` or `tools`"
        )
    try:
        _type_name(name)
    except ValueError as error:
        raise TaskRefused(str(error)) from None
    return SubagentType()


def child_spec(
    request: TaskRequest, kind: SubagentType, parent: AgentSpec | None, **own: Any
) -> AgentSpec:
    """The spec of a Task's child, or TaskRefused. The fields in `own` replace the type's.

    Without a `parent`, the orchestrator is the caller, and it may pass on anything.
    """
    fields = {key: value for key, value in kind if key in AgentSpec.model_fields} | own
    if parent:
        fields |= _from_parent(kind, parent)
    if not (fields["command"] or fields["model"] or fields["runner"]):
        raise TaskRefused(
            "there is no model to inherit: name a subagent_type that has a `model` or a `command`"
        )
    if fields["runner"] and parent:
        for key in AgentSpec.marked(ModelOnly):
            del fields[key]
    if request.system_prompt:
        fields["system_prompt"] = request.system_prompt
    fields["tools"] = _child_tools(request, kind, parent, fields["runner"])
    if servers := fields.get("mcp_servers"):  # A server with no listed tool would give all.
        used = set(map(server_of, fields["tools"]))
        fields["mcp_servers"] = {name: each for name, each in servers.items() if name in used}
    try:
        with plain_errors(AgentSpec):
            return AgentSpec.model_validate({"name": UNNAMED, "prompt": request.prompt, **fields})
    except ValueError as error:
        raise TaskRefused(str(error)) from None


def _from_parent(kind: SubagentType, parent: AgentSpec) -> dict[str, Any]:
    fields, given = {}, kind.given()
    for key, rule in AgentSpec.marked(Inherited).items():
        parents = getattr(parent, key)
        if key not in given:
            fields[key] = parents
        elif excess := list(rule.excess(given[key], parents)):
            raise TaskRefused(
                f"this type has {excess[0]} in `{key}`, which its parent lacks and so cannot "
                "pass on: give it to the parent too"
            )
        else:
            fields[key] = rule.combine(given[key], parents)

    # The runner and the model are inherited together, by a type that names no other kind of work.
    if not (kind.command or kind.model) and kind.runner in (None, parent.runner):
        fields |= {"runner": parent.runner, "model": parent.model}
        if parent.runner:
            fields |= {"command": parent.command, "asks_permission": parent.asks_permission}
    # Settings belong to one model, and their headers may hold a key for its provider.
    if not kind.command and kind.model in (None, parent.model):
        fields["model_settings"] = {**parent.model_settings, **kind.model_settings}
    # The size of a context window belongs to one model.
    if kind.model not in (None, parent.model) and parent.context_options:
        resized = parent.context_options.model_copy(update={"max_tokens": None})
        fields["context_options"] = kind.context_options or resized
    return fields


def _child_tools(
    request: TaskRequest, kind: SubagentType, parent: AgentSpec | None, runner: str | None
) -> list[ToolEntry]:
    held = _tools_to_pass_on(request, kind, parent)
    if runner:
        held = [each for each in held if each in CODING_AGENT_TOOLS]
    if request.tools is not None:
        if lacking := [each for each in request.tools if not passed_on(each, held)]:
            names = (name for name in map(name_of_tool, held) if name != EVERY_TOOL)
            raise TaskRefused(
                f"the tool {name_of_tool(lacking[0])[:100]!r} cannot be passed on; "
                f"choose from: {', '.join(names)}"
            )
        wanted = request.tools
    elif kind.tools is None and parent:
        wanted = held
    else:
        wanted = with_servers(DEFAULT_TOOLS if kind.tools is None else kind.tools, kind.mcp_servers)
    return [tool for each in (*wanted, *kind.additional_tools) for tool in passed_on(each, held)]


def _tools_to_pass_on(
    request: TaskRequest, kind: SubagentType, parent: AgentSpec | None
) -> list[ToolEntry]:
    if parent is None:
        listed = (*(request.tools or ()), *(kind.tools or ()), *kind.additional_tools)
        in_python = (each for each in listed if isinstance(each, PythonTool))
        return with_servers([*ALL_TOOLS, *in_python], kind.mcp_servers)
    servers = kind.given().get("mcp_servers", parent.mcp_servers)
    own = (each for each in own_tools_of(parent) if server_of(each) in (None, *servers))
    return [*tools_of(parent), *own]


def load_profiles(path: Path) -> dict[str, SubagentType]:
    """The types in a JSON file that teams share. A ValueError names the file and the mistake."""
    try:
        data = read_regular_file(path, MAX_PROFILES_BYTES + 1)
        if len(data) > MAX_PROFILES_BYTES:
            raise ValueError("a profiles file has at most 1 MiB")
        document = json.loads(data, object_pairs_hook=_refuse_repeated_keys)
        profiles = document.get("subagentTypes") if isinstance(document, dict) else None
        if not isinstance(profiles, dict):
            raise ValueError(f"expected {_PROFILES_SHAPE}")
        return {name: _profile(name, profile) for name, profile in profiles.items()}
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{path}: the JSON is nested too deeply for a profiles file") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found


def _profile(name: str, profile: object) -> SubagentType:
    try:
        _type_name(name)
        if not isinstance(profile, dict):
            raise ValueError(f"expected an object, as in {_PROFILES_SHAPE}")
        # If a mistyped "tools" were ignored, the child would get every tool.
        if unknown := [key for key in profile if key not in _PROFILE_KEYS]:
            keys = ", ".join(_PROFILE_KEYS)
            raise ValueError(f"unknown key {unknown[0]!r}; the keys are: {keys}")
        return SubagentType(**{_PROFILE_KEYS[key]: value for key, value in profile.items()})
    except ValueError as error:
        raise ValueError(f"type {name!r}: {error}") from None

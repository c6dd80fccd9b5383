"""The types of sub-agent that Task can start, and how a child's spec comes from its parent's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, model_validator

from ..disk import read_regular_file
from ..errors import TaskRefused
from .agent import RUNNER_RULES, AgentSpec, CommonOptions, Inherited, ModelOnly, tools_of
from .base import Seconds, plain_errors
from .task import TaskRequest
from .tools import ALL_TOOLS, DEFAULT_TOOLS, ToolNames

UNNAMED = "task"
"""What a child is called that has no type."""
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
    additional_tools: ToolNames = ()
    """Tools on top of `tools`, or of those that the Task call names."""
    timeout: Seconds | None = DEFAULT_TASK_TIMEOUT
    """Seconds that the sub-agent may take, from when it gets its turn."""

    @model_validator(mode="before")
    @classmethod
    def _none_means_inherit(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        inherited = cls.marked(Inherited)
        return {key: v for key, v in values.items() if v is not None or key not in inherited}


def type_for(request: TaskRequest, types: Mapping[str, SubagentType]) -> SubagentType:
    """The type that a Task names. A call with a prompt or tools of its own may name a new one."""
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
    # The size of a context window belongs to one model.
    if kind.model not in (None, parent.model) and parent.context_options:
        resized = parent.context_options.model_copy(update={"max_tokens": None})
        fields["context_options"] = kind.context_options or resized
    return fields


def _child_tools(
    request: TaskRequest, kind: SubagentType, parent: AgentSpec | None, runner: str | None
) -> list[str]:
    available = tools_of(parent) if parent else ALL_TOOLS
    if runner:
        available = tuple(name for name in available if name in RUNNER_RULES[runner].tools)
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
        raise ValueError(f"{path}: it is nested too deeply; profiles have 4 levels") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} stands twice in one object")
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

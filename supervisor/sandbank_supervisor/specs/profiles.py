"""A profiles file: types for Task, as JSON that several teams can share."""

import json
from pathlib import Path
from typing import Any

from ..disk import read_regular_file
from .subagents import TYPE_RULE, SubagentType, is_type_name

MAX_BYTES = 1024 * 1024

_FIELDS = {
    "description": "description",
    "systemPrompt": "system_prompt",
    "tools": "tools",
    "additionalTools": "additional_tools",
    "model": "model",
    "maxSteps": "max_steps",
}
_SHAPE = '{"subagentTypes": {NAME: {"systemPrompt": ..., "tools": [...]}}}'


def load_profiles(path: Path) -> dict[str, SubagentType]:
    """Raises ValueError, which names the file and the mistake."""
    try:
        data = read_regular_file(path, MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("a profiles file has at most 1 MiB")
        return _types(json.loads(data, object_pairs_hook=_without_repeats))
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} stands twice in one object")
        found[key] = value
    return found


def _types(document: object) -> dict[str, SubagentType]:
    profiles = document.get("subagentTypes") if isinstance(document, dict) else None
    if not isinstance(profiles, dict):
        raise ValueError(f"expected {_SHAPE}")
    types = {}
    for name, profile in profiles.items():
        try:
            types[name] = _type(name, profile)
        except ValueError as error:
            raise ValueError(f"type {name!r}: {error}") from None
    return types


def _type(name: str, profile: object) -> SubagentType:
    if not is_type_name(name):
        raise ValueError(TYPE_RULE)
    if not isinstance(profile, dict):
        raise ValueError(f"expected an object, as in {_SHAPE}")
    # A mistyped "tools" that was passed over would give the child every tool.
    if unknown := [key for key in profile if key not in _FIELDS]:
        raise ValueError(f"unknown key {unknown[0]!r}; the keys are: {', '.join(_FIELDS)}")
    return SubagentType(**{_FIELDS[key]: value for key, value in profile.items()})

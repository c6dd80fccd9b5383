"""Reads Claude Code's sub-agent files, such as `.claude/agents/reviewer.md`, as types for Task.

A type never gets more than its file asks for. What Sandbank cannot enforce is left out, with a
warning.
"""

import os
import re
from pathlib import Path
from typing import Any

from ..disk import read_regular_file
from ..front_matter import MAX_BYTES, NoFrontMatter, names_in, split_front_matter
from .subagents import SubagentType
from .tools import ALL_TOOLS, DEFAULT_TOOLS, WEB_KEY, WEB_TOOLS

MAX_FILES = 1000
MAX_TOOLS_NAMED = 10

_OUR_NAMES = {name.lower(): name for name in ALL_TOOLS} | {
    "agent": "Task",
    "askuserquestion": "AskUser",
    "multiedit": "Edit",
    "ls": "Read",
}
_CHANGE_FILES = ("Bash", "Write", "Edit")


def load_agent_files(folder: Path) -> tuple[dict[str, SubagentType], list[str]]:
    """The types in `folder` and below it, and a warning about each thing that was left out."""
    paths = sorted(folder.rglob("*.[Mm][Dd]"))
    if len(paths) > MAX_FILES:
        raise ValueError(f"{folder}: a folder can have at most {MAX_FILES:,} sub-agent files")
    types: dict[str, SubagentType] = {}
    warnings: list[str] = []
    left_out: set[str] = set()
    for path in paths:
        try:
            fields, body = split_front_matter(read_regular_file(path, MAX_BYTES + 1))
            name = re.sub(r"[^A-Za-z0-9_-]+", "-", str(fields.get("name") or path.stem))[:64]
            if name in types:
                raise ValueError(f"an earlier file has the name {name!r}")
            types[name] = _as_type(fields, body, left_out)
        except (OSError, ValueError) as error:
            if not (isinstance(error, NoFrontMatter) and path.stem.lower() == "readme"):
                reason = error.strerror if isinstance(error, OSError) else error
                warnings.append(f"skipped the sub-agent file {path}: {reason}")
    if left_out:
        named = sorted(left_out)
        if len(named) > MAX_TOOLS_NAMED:
            named[MAX_TOOLS_NAMED:] = [f"and {len(named) - MAX_TOOLS_NAMED} more"]
        warnings.append(f"the sub-agents in {folder} do not get these tools: {', '.join(named)}")
    return types, warnings


def _as_type(fields: dict[str, Any], body: str, left_out: set[str]) -> SubagentType:
    if fields.get("hooks"):
        raise ValueError(
            "the file has `hooks`, which may keep the sub-agent safe, and Sandbank cannot run them"
        )
    options: dict[str, Any] = {
        "description": fields.get("description", ""),
        "system_prompt": body.strip() or None,
        "tools": _tools(fields, left_out),
    }
    # "sonnet" and the like are Claude Code's own names. Such a type runs on its parent's model.
    if ":" in (model := str(fields.get("model", ""))):
        options["model"] = model
    if turns := fields.get("maxturns"):
        options["max_steps"] = int(turns) if str(turns).isdecimal() else turns
    return SubagentType(**options)


def _tools(fields: dict[str, Any], left_out: set[str]) -> list[str] | None:
    # A rule such as `Bash(rm:*)` cannot be enforced, so it denies the whole tool or grants nothing.
    denied = {_ours(name.partition("(")[0]) for name in names_in(fields.get("disallowedtools", ""))}
    if str(fields.get("permissionmode")).lower() == "plan":
        denied.update(_CHANGE_FILES)
    if fields.get("tools", "") in ("", "*", ["*"]):
        return [name for name in DEFAULT_TOOLS if name not in denied] if denied else None
    wanted = dict.fromkeys(map(_ours, names_in(fields["tools"])))
    usable = set(ALL_TOOLS) - set(() if os.environ.get(WEB_KEY) else WEB_TOOLS)
    left_out.update(wanted.keys() - usable)
    return [name for name in wanted if name in usable and name not in denied]


def _ours(name: str) -> str:
    return _OUR_NAMES.get(name.lower(), name)

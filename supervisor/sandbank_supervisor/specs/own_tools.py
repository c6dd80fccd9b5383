"""The user's own tools: Python functions and toolsets, and MCP servers.

In an agent's `tools`, a Python tool is a `PythonTool`, and a tool of an MCP server is the name
`mcp__SERVER__TOOL`. The name `mcp__SERVER` stands for all the tools of that server.
"""

import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from .base import Seconds, Spec, Text, expand_variables, team_folder
from .tools import ALL_TOOLS

EVERY_TOOL = "*"
TOOL_NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"
"""The names that all providers accept."""
_TAKEN = (*ALL_TOOLS, "Fail", "final_result", "run_code")
_SERVER_NAME = r"[A-Za-z0-9-]+(?:_[A-Za-z0-9-]+)*"
_MCP_NAME = rf"mcp__({_SERVER_NAME})(?:__[A-Za-z0-9_-]+)?"
_REFERENCE = r"[\w.]+:[\w.]+"


@dataclass(frozen=True)
class PythonTool:
    """A function, a pydantic-ai `Tool` or a toolset. Its code runs in the supervisor."""

    name: str
    """For a toolset, this is `EVERY_TOOL`, or the name of the tool that a sub-agent was given."""
    source: Any


ToolEntry = str | PythonTool


def is_pydantic_ai(value: object, module: str, class_name: str) -> bool:
    """An `isinstance` that does not import pydantic-ai, which takes seconds and is optional."""
    loaded = sys.modules.get(f"pydantic_ai.{module}")
    return isinstance(value, getattr(loaded, class_name, ()))


def is_toolset(value: object) -> bool:
    return is_pydantic_ai(value, "toolsets", "AbstractToolset")


def python_tool(source: Any) -> PythonTool:
    if isinstance(source, PythonTool):
        return source
    if is_toolset(source):
        return PythonTool(EVERY_TOOL, source)
    if is_pydantic_ai(source, "tools", "Tool"):
        name = source.name
    elif callable(source):
        name = getattr(source, "__name__", "")
    else:
        kind = type(source).__name__
        raise ValueError(f"expected a tool's name, a function or a toolset, found a {kind}")
    if name in _TAKEN or name.startswith("mcp__") or not re.fullmatch(TOOL_NAME, name):
        raise ValueError(
            f"a tool cannot be named {name!r}. Rename the function, "
            "or give it a name with pydantic_ai.Tool(function, name=...)"
        )
    return PythonTool(name, source)


def import_tool(reference: str, folder: Path | None = None) -> PythonTool:
    """`folder` stays on `sys.path`, so that the module can import its neighbours later on."""
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        source = pkgutil.resolve_name(reference)
    except (Exception, SystemExit) as error:  # Importing runs the user's code.
        raise ValueError(
            f"{reference} cannot be imported: {type(error).__name__}: {error}"
        ) from None
    return python_tool(source)


def _tool_entry(value: object, info: ValidationInfo) -> ToolEntry:
    if not isinstance(value, str):
        return python_tool(value)
    if value in ALL_TOOLS or server_of(value):
        return value
    if re.fullmatch(_REFERENCE, value):
        return import_tool(value, team_folder(info))
    raise ValueError(
        f"there is no tool {value[:100]!r}; the tools are {', '.join(ALL_TOOLS)}. "
        'Name one of your own as "module:function" or "mcp__SERVER__TOOL"'
    )


def _no_name_twice(entries: Sequence[ToolEntry]) -> Sequence[ToolEntry]:
    sources: dict[str, object] = {}
    for each in entries:
        if isinstance(each, str) or is_toolset(each.source):
            continue
        if sources.setdefault(each.name, each.source) != each.source:
            raise ValueError(f"two tools are named {each.name!r}")
    return entries


_ENTRY_SCHEMA = {
    "anyOf": [
        {"enum": [*ALL_TOOLS]},
        {"type": "string", "pattern": f"^({_REFERENCE}|{_MCP_NAME})$"},
    ]
}
ToolEntries = Annotated[
    Sequence[Annotated[Any, PlainValidator(_tool_entry), WithJsonSchema(_ENTRY_SCHEMA)]],
    AfterValidator(_no_name_twice),
]


def server_of(entry: ToolEntry) -> str | None:
    """The name of the MCP server, if the entry is that server or one of its tools."""
    found = re.fullmatch(_MCP_NAME, entry) if isinstance(entry, str) else None
    return found[1] if found else None


def with_servers(entries: Iterable[ToolEntry], servers: Iterable[str]) -> list[ToolEntry]:
    """Adds all the tools of each server from which `entries` does not pick any."""
    entries = list(entries)
    picked_from = set(map(server_of, entries))
    return [*entries, *(f"mcp__{name}" for name in servers if name not in picked_from)]


def name_of_tool(entry: ToolEntry) -> str:
    return entry if isinstance(entry, str) else entry.name


def passed_on(wanted: ToolEntry, held: Sequence[ToolEntry]) -> list[ToolEntry]:
    """The tools that a sub-agent gets if it asks for `wanted`, and its parent has `held`."""
    python_tools = [each for each in held if isinstance(each, PythonTool)]
    if isinstance(wanted, PythonTool) and wanted.name == EVERY_TOOL:
        return [each for each in python_tools if each.source is wanted.source]
    name = name_of_tool(wanted)
    if name != EVERY_TOOL and (same := [each for each in held if name_of_tool(each) == name]):
        return same
    if server := server_of(name):
        if f"mcp__{server}" in held:
            return [name]
        return [each for each in held if name == f"mcp__{server_of(each)}"]
    if isinstance(wanted, PythonTool) or name in _TAKEN or not re.fullmatch(TOOL_NAME, name):
        return []
    # A toolset names its tools only when it runs, so the child finds out which has this one.
    return [replace(each, name=name) for each in python_tools if each.name == EVERY_TOOL]


def _server_name(name: str) -> str:
    if len(name) > 32 or not re.fullmatch(_SERVER_NAME, name):
        raise ValueError(
            "a server's name has 1 to 32 letters, digits, '-' or single '_' between them"
        )
    return name


def _expanded(text: str, info: ValidationInfo) -> str:
    return expand_variables(text) if team_folder(info) else text


_Expanded = Annotated[str, AfterValidator(_expanded)]


class McpServer(Spec):
    """An MCP server whose tools a model agent can call."""

    command: Text | None = None
    """A program that runs in the agent's sandbox, and speaks MCP on its standard streams."""
    args: Sequence[str] = ()
    """The program's arguments."""
    env: Mapping[str, _Expanded] = Field(default={}, repr=False)
    """Variables for the program, on top of the agent's. A team file expands ${NAME}."""
    url: _Expanded | None = Field(default=None, repr=False)
    """The address of an HTTP server, which the supervisor calls. A team file expands ${NAME}."""
    headers: Mapping[str, _Expanded] = Field(default={}, repr=False)
    """Headers for the HTTP server, which the sandbox never sees. A team file expands ${NAME}."""
    timeout: Seconds = 300
    """Seconds that the server may take to start, and to answer one call."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("an MCP server needs either a `command` or a `url`")
        if self.url is not None and not re.match(r"(?i)https?://[^/\s]", self.url):
            raise ValueError("`url` must begin with http:// or https://")
        if self.headers if self.command else self.args or self.env:
            raise ValueError("`args` and `env` go with a `command`, and `headers` with a `url`")
        return self


McpServers = Mapping[Annotated[str, AfterValidator(_server_name)], McpServer]

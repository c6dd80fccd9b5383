"""Offers the user's own tools to a model, under the same rules as Sandbank's."""

import asyncio
import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ApprovalRequired, ModelRetry, UserError
from pydantic_ai.messages import ToolReturn, is_multi_modal_content
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_core import to_jsonable_python

from ...policy import Need
from ...sandboxes import Sandbox
from ...specs.agent import own_tools_of
from ...specs.own_tools import (
    EVERY_TOOL,
    TOOL_NAME,
    PythonTool,
    is_toolset,
    name_of_tool,
    server_of,
)
from ...waiting import settled
from ..runner import RunnerConfig
from ..tools import OutputPolicy, ToolError, Tools
from ..tools.output import bounded, encodable

_COMBINATORS = ("anyOf", "oneOf", "allOf")


async def open_own_tools(
    config: RunnerConfig,
    sandbox: Sandbox,
    env: Mapping[str, str],
    siblings: Tools,
    stack: contextlib.AsyncExitStack,
) -> AbstractToolset[Any] | None:
    """Starts the agent's MCP servers and enters its toolsets, which last as long as `stack`."""
    entries = own_tools_of(config.spec)
    if not entries:
        return None
    python_tools = [each for each in entries if isinstance(each, PythonTool)]
    names = {name_of_tool(each) for each in entries}
    toolsets = []
    for source in {id(each.source): each.source for each in python_tools}.values():
        toolset = source if is_toolset(source) else FunctionToolset[Any]([source])
        await stack.enter_async_context(toolset)
        picked = {each.name for each in python_tools if each.source is source}
        toolsets.append(_picked(toolset, picked, everything=EVERY_TOOL))
    for name, server in config.spec.mcp_servers.items():
        # In a thread, because the library takes a second to load.
        mcp = await asyncio.to_thread(import_module, ".mcp_servers", __package__)
        connection = mcp.connected(name, server, sandbox, env, config.log)
        toolset = await stack.enter_async_context(connection)
        toolsets.append(_picked(toolset, names, everything=f"mcp__{name}"))
    wholes = {EVERY_TOOL, *(f"mcp__{name}" for name in config.spec.mcp_servers)}
    return _OwnTools(CombinedToolset(toolsets), names - wholes, siblings, sandbox)


def _picked(
    toolset: AbstractToolset[Any], names: set[str], everything: str
) -> AbstractToolset[Any]:
    return toolset if everything in names else toolset.filtered(lambda _, tool: tool.name in names)


@dataclass
class _OwnTools(WrapperToolset[Any]):
    """Tells the policy what each call needs, cuts long results, and turns errors into results."""

    expected: set[str]
    """The tools that were listed by name, and so must exist."""
    siblings: Tools
    sandbox: Sandbox

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        if missing := self.expected - tools.keys():
            raise UserError(
                f"it was given the tool {min(missing)}, but no server or toolset has it"
            )
        self.expected = set()  # A toolset may withdraw a tool later on.
        for name in tools:
            if not re.fullmatch(TOOL_NAME, name):
                raise UserError(
                    f"providers refuse the tool name {name!r}: rename it in its toolset"
                )
        return {
            name: replace(tool, tool_def=_guarded(tool.tool_def)) for name, tool in tools.items()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        hints = (tool.tool_def.metadata or {}).get("annotations") or {}
        try:
            if not hints.get("readOnlyHint"):
                self.siblings.check_not_planning(name)
            result = await super().call_tool(name, tool_args, ctx, tool)
        except ToolError as error:
            result = error.result
        except ModelRetry as error:
            result = {"error": error.message}
        except ApprovalRequired:
            result = {"error": f"{name} raised ApprovalRequired, but only a `policy` can ask."}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        finally:
            self.siblings.files_changed()
        return await self._bounded(result, name)

    async def _bounded(self, result: Any, name: str) -> Any:
        if isinstance(result, ToolReturn):
            return replace(result, return_value=await self._bounded(result.return_value, name))
        items = result if isinstance(result, list) else [result]
        if files := [each for each in items if is_multi_modal_content(each)]:
            rest = [each for each in items if not is_multi_modal_content(each)]
            return [await self._bounded(rest, name), *files] if rest else files
        value = to_jsonable_python(encodable(result), bytes_mode="base64", fallback=str)
        table = value if isinstance(value, dict) else {"result": value}
        short = await bounded(table, name, None, OutputPolicy(stash=[name]), self.sandbox)
        # A text, and each text in a list, becomes a block, and Anthropic refuses a blank block.
        has_blank = any(isinstance(each, str) and not each.strip() for each in items)
        return value if short == table and not has_blank else short


def _guarded(tool: ToolDefinition) -> ToolDefinition:
    metadata = dict(tool.metadata or {})
    if server := server_of(tool.name):
        need = Need(kind="mcp.server", action="call", id=server)
    else:
        need = Need(kind="python.tool", action="call", id=tool.name)
    declared = metadata.get("needs", lambda _: ())

    async def needs(args: dict[str, Any]) -> Sequence[Any]:
        return [need, *await settled(declared(args))]

    metadata["needs"] = needs
    if tool.kind == "unapproved":  # pydantic-ai would end the run to ask. Our policy asks a person.
        metadata["needs_approval"] = True
    return replace(
        tool,
        kind="function",
        metadata=metadata,
        parameters_json_schema=_acceptable(tool.parameters_json_schema),
        # Left to itself, pydantic-ai also makes schemas strict that OpenAI then refuses.
        strict=bool(tool.strict),
    )


def _acceptable(schema: dict[str, Any]) -> dict[str, Any]:
    """Loosens a schema for which providers would refuse every request.

    Providers want a plain object at the top, and OpenAI wants `items` in every array. The tool
    itself still checks its arguments.
    """
    top = {key: value for key, value in schema.items() if key not in (*_COMBINATORS, "enum", "not")}
    properties = dict(schema.get("properties") or {})
    for alternative in (each for key in _COMBINATORS for each in schema.get(key, ())):
        properties = {**alternative.get("properties", {}), **properties}
    return dict(_with_items({**top, "type": "object", "properties": properties}))


def _with_items(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_items(each) for each in node]
    if not isinstance(node, dict):
        return node
    node = {key: _with_items(value) for key, value in node.items()}
    return {"items": {}, **node} if node.get("type") == "array" else node

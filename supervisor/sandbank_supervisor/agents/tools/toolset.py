"""The toolset. A call passes through gates, approval, the cache, transforms and output limits."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from ...policy import Need
from ...sandboxes import Sandbox, SandboxError
from ...specs.tools import CORE_TOOLS, PLAN_SWITCHES, SANDBOX_TOOLS, WEB_TOOLS, ToolOptions
from ...waiting import settled
from .bash import BASH
from .cache import ResultCache
from .executor import Executor
from .files import EDIT, READ, WRITE
from .output import OutputPolicy, bounded, files_in, room_for
from .planning import OnAsk, OnPlanSubmit, OnUpdate, Planning
from .search import GLOB, GREP
from .seen import SeenFiles
from .tool import Call, Parameters, Result, Tool, ToolError
from .web import Web

MAX_INTERRUPTED = 16
JSON_RETRIES = 5
"""How often in a row a model may send one tool something that is not a JSON object."""
ANY_OBJECT = SchemaValidator(core_schema.dict_schema())

Gate = Callable[[str, dict[str, Any]], str | Awaitable[str | None] | None]
Transform = Callable[[str, dict[str, Any], Result], Result | Awaitable[Result]]
OnApproval = Callable[[str, dict[str, Any]], bool | Awaitable[bool]]


class Tools(AbstractToolset[Any]):
    """The tools in `names`, working in `sandbox`. Nothing starts there before the first call.

    The shell and plan mode last from one run of an agent to the next, until `close`.
    Callbacks may be plain or async. docs/reference/tools.md describes each argument.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        names: Iterable[str | Tool[Any]] = CORE_TOOLS,
        *,
        working_directory: str | None = None,
        default_timeout: float = 120,
        options: Mapping[str, ToolOptions] | None = None,
        output: OutputPolicy | None = None,
        cache: ResultCache | None = None,
        before_execute: Sequence[Gate] = (),
        after_execute: Sequence[Transform] = (),
        on_update: OnUpdate | None = None,
        on_ask: OnAsk | None = None,
        on_plan_submit: OnPlanSubmit | None = None,
        on_approval: OnApproval | None = None,
        web: Web | None = None,
    ) -> None:
        self._executor = Executor(sandbox, working_directory)
        self._planning = Planning(on_update, on_ask, on_plan_submit)
        offered: list[Tool[Any]] = [BASH, READ, WRITE, EDIT, GLOB, GREP, *self._planning.tools()]
        self._tools = _choose(names, offered + (web.tools() if web else []))
        if unknown := set(options or ()) - {*SANDBOX_TOOLS, *self._tools}:
            raise ValueError(f"`options` has unknown tools: {', '.join(sorted(unknown))}")
        self._options = dict.fromkeys(self._tools, ToolOptions()) | dict(options or {})
        self._default_timeout = default_timeout
        self._seen = SeenFiles(is_enforced=READ.name in self._tools)
        self._definitions = [self._define(tool) for tool in self._tools.values()]
        self._output = output
        self._cache = cache
        self._gates = before_execute
        self._transforms = after_execute
        self._on_approval = on_approval
        self._write_lock = asyncio.Lock()
        self._interrupted: dict[str, Result] = {}

    @property
    def hints(self) -> dict[str, str]:
        """One line on each tool, for the system prompt."""
        return {name: tool.hint or tool.description for name, tool in self._tools.items()}

    @property
    def plan_mode(self) -> bool:
        return self._planning.plan_mode

    def check_not_planning(self, name: str) -> None:
        """Raise ToolError in plan mode, for a tool that may change something."""
        if self.plan_mode:
            raise ToolError(f"{name} is blocked in plan mode. Call ExitPlanMode first.")

    async def needs(self, name: str, args: Mapping[str, Any]) -> list[Need]:
        """The permissions that a call needs. Raises ToolError if the call is malformed."""
        tool = self._tool(name)
        return await tool.needs(tool.parse(args), self._executor) if tool.needs else []

    async def diff(self, name: str, args: Mapping[str, Any]) -> str | None:
        """What a call of Write or Edit would change. None if it would fail, or for other tools."""
        tool = self._tool(name)
        try:
            return await tool.diff(tool.parse(args), self._new_call(name)) if tool.diff else None
        except (ToolError, SandboxError, UnicodeError):
            return None

    async def call(self, name: str, args: Mapping[str, Any], call_id: str | None = None) -> Result:
        """Run a tool. Any failure is a result with `error`. Cancelling kills what it runs.

        A call with a `call_id` counts as the model's, which must read a file before replacing it.
        """
        call = self._new_call(name, is_from_model=call_id is not None)
        limit = call.options.max_output_length
        try:
            tool = self._tool(name)
            limit = limit or tool.max_output_length
            call.room = room_for(limit, self._output)
            result = await self._call_with_layers(tool, args, call)
        except asyncio.CancelledError:
            if call_id and call.partial_result:
                self._interrupted[call_id] = await bounded(
                    call.partial_result(), name, limit, None, self._executor.sandbox
                )
                if len(self._interrupted) > MAX_INTERRUPTED:
                    del self._interrupted[next(iter(self._interrupted))]
            raise
        except Exception as error:
            result = _failure(error)
        return await bounded(result, name, limit, self._output, self._executor.sandbox)

    def output_so_far(self, call_id: str) -> Result | None:
        """The output of a cancelled call, which is available once the cancellation has finished."""
        return self._interrupted.get(call_id)

    def files_changed(self) -> None:
        """Drop cached results, because something other than these tools changed the files."""
        if self._cache:
            self._cache.files_changed(self._executor.sandbox)

    async def close(self) -> None:
        """Forget the shell and remove its files. Call it before the sandbox is destroyed."""
        await self._executor.close()

    @property
    def id(self) -> str:
        return "sandbank-tools"

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            definition.name: ToolsetTool(
                toolset=self,
                tool_def=_for_provider(definition, ctx.model.system),
                max_retries=JSON_RETRIES,
                args_validator=ANY_OBJECT,
            )
            for definition in self._definitions
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Result | list[Any]:
        result = await self.call(name, tool_args, ctx.tool_call_id)
        if files := files_in(result):  # pydantic-ai finds files in a list, but not in a dict.
            return [{key: result[key] for key in result if key not in files}, *files.values()]
        return result

    def _new_call(self, name: str, *, is_from_model: bool = False) -> Call:
        options = self._options.get(name) or ToolOptions()
        seen = self._seen if is_from_model else SeenFiles(is_enforced=False)
        return Call(self._executor, options, options.timeout or self._default_timeout, seen)

    def _tool(self, name: str) -> Tool[Any]:
        if name not in self._tools:
            raise ToolError(f"There is no tool {name}. The tools are: {', '.join(self._tools)}.")
        return self._tools[name]

    def _define(self, tool: Tool[Any]) -> ToolDefinition:
        options = self._options[tool.name]
        description = tool.description
        if tool.describe_limits:
            description += " " + tool.describe_limits(self._new_call(tool.name))
        return ToolDefinition(
            name=tool.name,
            description=description,
            parameters_json_schema=tool.schema(),
            return_schema={"type": "object"},
            strict=options.strict,
            sequential=tool.changes_files or tool.name in PLAN_SWITCHES,
            metadata={
                "needs": partial(self.needs, tool.name),
                "diff": partial(self.diff, tool.name),
            },
            **options.provider_options,
        )

    async def _call_with_layers(self, tool: Tool[Any], given: Any, call: Call) -> Result:
        parsed = tool.parse(given)
        args = parsed.model_dump(mode="json", by_alias=True)
        await self._check_allowed(tool, args, call.options)
        run = partial(self._run, tool, parsed, call)
        if self._cache and tool.name in self._cache.tools and not tool.changes_files:
            identity = tool.name, args, self._executor.folder, call.options.allowed_paths, call.room
            sandbox = self._executor.sandbox
            result = await self._cache.get_or_run(
                sandbox, identity, run, reads_files=tool.reads_files
            )
        else:
            result = await run()
        for transform in self._transforms:
            result = await settled(transform(tool.name, args, result))
        return result

    async def _check_allowed(
        self, tool: Tool[Any], args: dict[str, Any], options: ToolOptions
    ) -> None:
        if tool.changes_files:
            self.check_not_planning(tool.name)
        for gate in self._gates:
            if (refusal := await settled(gate(tool.name, args))) is not None:
                raise ToolError(str(refusal))
        rule = options.needs_approval
        if await settled(rule(args)) if callable(rule) else rule:
            if not self._on_approval:
                raise ToolError(f"{tool.name} needs approval, and nobody is there to give it.")
            if await settled(self._on_approval(tool.name, args)) is not True:
                raise ToolError(f"This call of {tool.name} was not approved.")

    async def _run(self, tool: Tool[Any], args: Parameters, call: Call) -> Result:
        if not tool.changes_files:
            return await _run_with_timeout(tool, args, call)
        async with self._write_lock:
            try:
                return await _run_with_timeout(tool, args, call)
            finally:
                self.files_changed()


def _for_provider(definition: ToolDefinition, provider: str) -> ToolDefinition:
    """Removes `null` from a strict tool's types for Anthropic, which allows 16 unions in total."""
    if not (definition.strict and provider == "anthropic"):
        return definition
    schema = deepcopy(definition.parameters_json_schema)
    for parameter in schema["properties"].values():
        match parameter:
            case {"anyOf": [only_type, {"type": "null"}]}:
                del parameter["anyOf"]
                parameter.update(only_type)
    return replace(definition, parameters_json_schema=schema)


async def _run_with_timeout(tool: Tool[Any], args: Parameters, call: Call) -> Result:
    deadline = asyncio.timeout(None if tool.times_itself else call.timeout)
    try:
        async with deadline:
            return await tool.run(args, call)
    except Exception as error:
        if deadline.expired():
            return {"error": f"{tool.name} was stopped after {call.timeout:g} s, its time limit."}
        return _failure(error)


def _failure(error: Exception) -> Result:
    if isinstance(error, ToolError):
        return error.result
    if isinstance(error, SandboxError):  # The model has no use for the provider's name and id.
        return {"error": error.reason}
    return {"error": str(error) or repr(error)}


def _choose(names: Iterable[str | Tool[Any]], offered: list[Tool[Any]]) -> dict[str, Tool[Any]]:
    known = {tool.name: tool for tool in offered}
    chosen = {}
    for name in names:
        if isinstance(name, Tool):
            chosen[name.name] = name
        elif name in known:
            chosen[name] = known[name]
        elif name in WEB_TOOLS:
            raise ValueError(f"{name} needs web=Web(api_key, model)")
        else:
            raise ValueError(f"there is no tool {name!r}; the tools are {', '.join(SANDBOX_TOOLS)}")
    return chosen

"""The Task tool, for our model agents and for any other pydantic-ai agent."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Protocol

from sandbank_agent.tools import TASK_PERMISSION, task_definition

from ...sandboxes import Sandbox
from ...specs.subagents import SubagentType, type_for
from ...specs.task import TaskRequest, TaskResult
from ..tools import CORE_TOOLS, OutputPolicy, Tool, ToolError, Tools
from ..tools.tool import Result
from .relay_tools import table_tool


class StartsTasks(Protocol):
    """What `tools_with_task` uses of a `Session`."""

    @property
    def subagents(self) -> Mapping[str, SubagentType]: ...

    @property
    def task(self) -> Callable[..., Awaitable[TaskResult]]: ...


def task_tool(
    types: Mapping[str, SubagentType],
    siblings: Callable[[], Tools],
    run: Callable[[TaskRequest], Awaitable[TaskResult]],
    start: Callable[[TaskRequest], Awaitable[str]] | None = None,
) -> Tool[Any]:
    """`siblings` returns the toolset that has this tool. `start` enables background Tasks."""

    async def call(args: dict[str, Any]) -> Result:
        siblings().check_not_planning("Task")
        background = args.pop("background", False)
        request = TaskRequest(**args)
        if start and background:
            return {"subagent": await start(request), "background": True}
        try:
            return (await run(request)).as_dict()
        finally:
            siblings().files_changed()

    return table_tool(
        task_definition(types, background=start is not None),
        TASK_PERMISSION,
        call,
        hint="Delegate self-contained work, and check what comes back.",
    )


def tools_with_task(
    session: StartsTasks,
    sandbox: Sandbox,
    *,
    files: str | os.PathLike[str],
    model: str | None = None,
    names: Iterable[str] = CORE_TOOLS,
    **options: Any,
) -> Tools:
    """`Tools(sandbox, names, **options)` and Task, whose sub-agents run in `session`.

    `files` is the sandbox's working folder on this machine, and `model` is for the types that
    name none. A sub-agent has no tool that is not in `names`.
    """
    own = tuple(names)
    options.setdefault("output", OutputPolicy(stash=["Task"]))

    async def run(request: TaskRequest) -> TaskResult:
        kind = SubagentType() if request.resume else type_for(request, session.subagents)
        usual = own if kind.tools is None else kind.tools
        wanted = usual if request.tools is None else request.tools
        demanded = (*(request.tools or ()), *kind.additional_tools)
        if lacking := [name for name in demanded if name not in own]:
            raise ToolError(f"You cannot pass on the tool {lacking[0]!r}, since you lack it.")
        return await session.task(
            request.prompt,
            subagent_type=request.subagent_type,
            description=request.description,
            system_prompt=request.system_prompt,
            tools=[name for name in own if name in wanted],
            files=files,
            merge=True,
            resume=request.resume,
            model=model,
        )

    tools: Tools = Tools(
        sandbox, [*own, task_tool(session.subagents, lambda: tools, run)], **options
    )
    return tools

"""The Task tool, for our model agents and for any other pydantic-ai agent."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import Field

from ...policy import Need
from ...sandboxes import Sandbox
from ...specs.subagents import SubagentType, type_for
from ...specs.task import TaskRequest, TaskResult, need_of_task
from ..tools import CORE_TOOLS, OutputPolicy, Parameters, Tool, ToolError, Tools
from ..tools.tool import Result

if TYPE_CHECKING:
    from ...session.session import Session

DESCRIPTION = """\
Hand a piece of work to a sub-agent. It gets a copy of your files and your prompt, and nothing \
else of this conversation. Its changes are merged into your files before its result comes back. \
Several calls in one turn run at the same time. For a type that is not listed, give a \
system_prompt or tools."""


class TaskInput(Parameters):
    description: str = Field(description="The work, in a few words.")
    prompt: str = Field(description="All that the sub-agent must know, and what to report.")
    subagent_type: str
    system_prompt: str | None = Field(None, description="In place of the type's.")
    tools: list[str] | None = Field(None, description="In place of the type's; among your own.")


class BackgroundTaskInput(TaskInput):
    background: bool = Field(False, description="Return at once; the result comes as a message.")


def task_tool(
    types: Mapping[str, SubagentType],
    siblings: Callable[[], Tools],
    run: Callable[[TaskRequest], Awaitable[TaskResult]],
    start: Callable[[TaskRequest], Awaitable[str]] | None = None,
) -> Tool[Any]:
    """`siblings` gives the toolset that it joins. With `start`, it offers the background."""

    async def call(args: TaskInput, _: object) -> Result:
        if siblings().plan_mode:
            raise ToolError("Task is blocked in plan mode. Call ExitPlanMode first.")
        request = TaskRequest(**args.model_dump(exclude={"background"}))
        if start and isinstance(args, BackgroundTaskInput) and args.background:
            return {"subagent": await start(request), "background": True}
        try:
            return (await run(request)).as_dict()
        finally:
            siblings().files_changed()

    async def needs(args: TaskInput, _: object) -> list[Need]:
        return [need_of_task(args.subagent_type)]

    listed = [f"- {name}: {_purpose(kind)}" for name, kind in types.items()]
    return Tool(
        "Task",
        "\n".join([DESCRIPTION, "Types:", *listed] if listed else [DESCRIPTION]),
        BackgroundTaskInput if start else TaskInput,
        call,
        hint="Delegate work that stands on its own, and check what comes back.",
        needs=needs,
        times_itself=True,
    )


def tools_with_task(
    session: "Session",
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
        kind = type_for(request, session.subagents)
        usual = own if kind.tools is None else kind.tools
        wanted = usual if request.tools is None else request.tools
        demanded = (*(request.tools or ()), *kind.additional_tools)
        if lacking := [name for name in demanded if name not in own]:
            raise ToolError(f"You have no tool {lacking[0]!r} to pass on.")
        return await session.task(
            request.prompt,
            subagent_type=request.subagent_type,
            description=request.description,
            system_prompt=request.system_prompt,
            tools=[name for name in own if name in wanted],
            files=files,
            merge=True,
            model=model,
        )

    tools: Tools = Tools(
        sandbox, [*own, task_tool(session.subagents, lambda: tools, run)], **options
    )
    return tools


def _purpose(kind: SubagentType) -> str:
    return kind.description or (kind.system_prompt or "no description")[:300]

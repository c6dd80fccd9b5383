"""Which work a spec stands for, and whether this machine has what that takes."""

import asyncio
from collections.abc import Iterable
from importlib import import_module
from typing import cast

from ..lifecycle.work import Work
from ..sandboxes import Needs, NoUsableProvider, Scheduler, UnsupportedOption
from ..specs.agent import AgentSpec, ContextOptions, needs_of, passed_variables
from ..specs.subagents import SubagentType
from ..specs.task import TaskRequest
from .claude.access import check_access
from .command import Command
from .model.check import check_model, check_tools


async def work_class(spec: AgentSpec) -> type[Work]:
    if spec.model is None and not spec.runner:
        return Command
    module, name = (".claude.work", "ClaudeWork") if spec.runner else (".model.work", "ModelWork")
    # Their libraries take seconds to load.
    loaded = await asyncio.to_thread(import_module, module, __package__)
    return cast("type[Work]", getattr(loaded, name))


class Preflight:
    """A session's checks before it starts an agent. Each model is tried once."""

    def __init__(self) -> None:
        self._usable_models: set[str] = set()

    async def check_work(self, work: AgentSpec | SubagentType, scheduler: Scheduler) -> None:
        """Raise an error that says what to install or set, if something is missing."""
        if isinstance(work, AgentSpec):
            try:
                provider = (await scheduler.choose(needs_of(work))).provider
            except (NoUsableProvider, UnsupportedOption) as error:
                raise type(error)(f"for the agent {work.name!r}, {error}") from None
        elif work.runner:
            needs = Needs(providers=work.providers, capabilities=["exec.stream"])
            provider = (await scheduler.choose(needs)).provider
        if work.runner:
            await check_access(
                provider, {**passed_variables(work.pass_env or ()), **(work.env or {})}
            )
        else:
            more = work.additional_tools if isinstance(work, SubagentType) else ()
            await self._check(work.model, [*(work.tools or ()), *more], work.context_options)

    async def check_request(
        self, request: TaskRequest, kind: SubagentType | None, model: str | None
    ) -> None:
        """As `check_work`, for the orchestrator's Task. A runner has its own names for models."""
        if not (kind and kind.runner):
            await self._check(model, request.tools)

    async def _check(
        self, model: str | None, tools: Iterable[str] | None, context: ContextOptions | None = None
    ) -> None:
        check_tools(tuple(tools or ()))
        for name in (model, context and context.summarizer_model):
            if name and name not in self._usable_models:
                await check_model(name)
                self._usable_models.add(name)

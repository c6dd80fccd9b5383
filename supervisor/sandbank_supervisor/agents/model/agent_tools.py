"""The tools of one model agent, and the instructions that go with them."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, ToolsetTool, WrapperToolset

from sandbank_agent import AsyncClient

from ...events import Todos, ToolApproval, ToolDecision, ToolResult
from ...policy import Approval, Policy
from ...policy.person import PLAN_TOOL
from ...sandboxes import Sandbox
from ...specs.tools import SANDBOX_TOOLS, WEB_KEY
from ..access import Access
from ..context import Instructions
from ..guard import PolicyToolset
from ..inbox import Inbox
from ..runner import Host, RunnerConfig, briefing
from ..skills import skill_toolset
from ..tools import OutputPolicy, ResultCache, Tool, ToolError, Tools, Web
from .hooks import Interruptible
from .memory import Memory
from .relay_tools import ModelRelayTools
from .task_tool import task_tool

HOW_TO_FAIL = "An answer reports that you succeeded. If you cannot do the work, call Fail instead."


@dataclass
class ShowingRefusals(WrapperToolset[Any]):
    """Adds the gateway's refusals to the result of Bash, since curl and git show only "403"."""

    access: Access

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        result = await super().call_tool(name, tool_args, ctx, tool)
        if name == "Bash" and isinstance(result, dict) and (lines := self.access.take_refusals()):
            return {**result, "network": "\n".join(lines)}
        return result


class AgentTools:
    """Assembles the tools that an agent's options ask for, and the system prompt about them."""

    def __init__(
        self,
        config: RunnerConfig,
        host: Host,
        sandbox: Sandbox,
        client: AsyncClient,
        inbox: Inbox,
        model: Model,
        memory: Memory | None,
    ) -> None:
        self._config, self._host, self._sandbox, self._inbox = config, host, sandbox, inbox
        names = config.tools
        task = task_tool(config.subagent_types, lambda: self.tools, host.task, host.start_task)
        chosen: list[str | Tool[Any]] = [each for each in names if each in SANDBOX_TOOLS]
        chosen += [t for t in (task, *ModelRelayTools(client, inbox).tools()) if t.name in names]
        if memory and (config.spec.tools is None or "Remember" in names):
            chosen.append(memory.tool())
        web_url = os.environ.get("PARALLEL_BASE_URL") or Web.base_url
        self.tools: Tools = Tools(
            sandbox,
            chosen,
            options=config.spec.tool_options,
            cache=ResultCache() if config.spec.result_cache else None,
            output=OutputPolicy(stash=set(names) - {"Read"}),
            on_update=lambda todos: host.emit(Todos(todos)),
            on_ask=partial(host.person.ask, config.name),
            on_plan_submit=self._submit_plan,
            web=Web(os.environ.get(WEB_KEY, ""), model, base_url=web_url),
        )

    async def _audit(self, record: dict[str, Any]) -> None:
        stage = {"approval": ToolApproval, "decision": ToolDecision, "call": ToolResult}
        about = record["call"], record["tool"], record["outcome"]
        names = ("reason", "duration_ms", "exit_code", "output")
        details = {name: record[name] for name in names if name in record}
        await self._host.emit(stage[record["event"]](*about, **details))

    async def _submit_plan(self, plan: str) -> None:
        """A refusal says why, so that the model does not revise a plan that nobody reads."""
        approval = Approval(self._config.name, PLAN_TOOL, {"plan": plan})
        if why := await self._host.person.objection(approval):
            raise ToolError(
                f"Plan mode stays on: {why}. Revise the plan, or give it as your final answer."
            )

    def toolset(
        self, context: Instructions, own: AbstractToolset[Any] | None
    ) -> AbstractToolset[Any]:
        """Every call passes the policy, and can be interrupted while it waits for approval."""
        config = self._config
        parts: list[AbstractToolset[Any]] = [self.tools, own] if own else [self.tools]
        if context.skills and "Skill" in config.tools:
            parts.append(skill_toolset(context.skills))
        guarded = PolicyToolset(
            ShowingRefusals(CombinedToolset(parts), self._host.access),
            config.spec.policy or Policy(),
            working_directory=self._sandbox.workdir,
            person=self._host.person,
            audit=self._audit,
            audits_output=True,
            agent=config.name,
        )
        return Interruptible(guarded, self._inbox, self.tools, self._host.waits)

    def instructions(self, context: Instructions, memories: str) -> str:
        hints = {k: hint for k, hint in self.tools.hints.items() if k in (*SANDBOX_TOOLS, "Task")}
        team = briefing(
            self._config, self._host, mail_arrives="in the user's turn", how_to_fail=HOW_TO_FAIL
        )
        return "\n\n".join(filter(None, [team, context.system_prompt(hints), memories]))

    async def aclose(self) -> None:
        await self.tools.close()

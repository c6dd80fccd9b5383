"""The runner for Claude Code. All of it runs in the sandbox, and only the key stays outside."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    McpSdkServerConfig,
    ToolAnnotations,
    create_sdk_mcp_server,
    tool,
)

from sandbank_agent.cli.hook import hook_settings
from sandbank_agent.tools import ToolError, task_definition

from ...errors import TaskRefused
from ...events import Prompt
from ...sandboxes import Process, Sandbox
from ...specs.budget import Budget
from ...specs.coding_agents import OWN_TOOLS
from ...specs.task import TaskRequest
from ...specs.tools import RELAY_TOOLS
from ...waiting import cancel_and_wait, uninterrupted
from ..access import first_key_set
from ..coding import SMALLEST_COST, CodingRunner
from ..runner import (
    TERMINATION_GRACE,
    Host,
    Outcome,
    RunnerConfig,
)
from .access import KEYS, QUIET, login_variables, program_in
from .meter import Meter
from .names import CLI_NAMES, RELAY_SERVER, TASK_SERVER
from .observer import PATIENCE, Guard, Observer, Recall
from .transport import Message, ProcessTransport

VARIABLES = {
    "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # Its answer ends it, and them with it.
    "CLAUDE_CODE_ENABLE_TASKS": "false",  # TodoWrite, in place of a second kind of task.
    "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",
    "ENABLE_TOOL_SEARCH": "false",
    "MCP_TOOL_TIMEOUT": str(PATIENCE * 1000),
}


def command_line(
    program: str, config: RunnerConfig, budget: Budget, trusts_project: bool
) -> list[str]:
    """Other users of the machine can read a command line, so it holds no prompt and no secret."""
    spec, tools = config.spec, config.tools
    withheld = [CLI_NAMES[name] for name in RELAY_TOOLS if name not in tools]
    options = {
        "input-format": "stream-json",
        "output-format": "stream-json",
        "permission-mode": "manual",
        "permission-prompt-tool": "stdio",
        "tools": ",".join(name for name in tools if name in OWN_TOOLS),
        "disallowedTools": ",".join([*withheld, f"mcp__{RELAY_SERVER}__Complete"]),
        "setting-sources": "project" if trusts_project else "",
        "settings": json.dumps(
            {"hooks": hook_settings("sandbank-agent hook"), "disableAllHooks": False}
        ),
        "mcp-config": json.dumps({"mcpServers": _servers(tools)}),
        "max-turns": spec.max_steps,
        # For a model whose price only Claude Code knows.
        "max-budget-usd": min(max(budget.cost_left, SMALLEST_COST), 1e9),
        **({"model": spec.model.removeprefix("anthropic:")} if spec.model else {}),
    }
    flags = ["--print", "--verbose", "--include-partial-messages", "--strict-mcp-config"]
    flags.append("--session-mirror")
    return [program, *flags, *(f"--{name}={value}" for name, value in options.items())]


def _servers(tools: tuple[str, ...]) -> dict[str, Any]:
    servers: dict[str, Any] = {}
    if set(tools).intersection(RELAY_TOOLS):
        servers[RELAY_SERVER] = {"command": "sandbank-agent", "args": ["mcp"], "alwaysLoad": True}
    if "Task" in tools:
        servers[TASK_SERVER] = {"type": "sdk", "name": TASK_SERVER}
    return servers


AT_ONCE = ToolAnnotations.model_validate({"readOnlyHint": True})
"""Claude Code runs calls side by side only with this hint. Each child writes to its own copy."""


def task_server(config: RunnerConfig, host: Host) -> McpSdkServerConfig:
    """Our Task in place of Claude Code's own. The server runs in the supervisor."""
    definition = task_definition(config.subagent_types)

    @tool(definition.name, definition.description, definition.schema(), annotations=AT_ONCE)
    async def task(args: dict[str, Any]) -> dict[str, Any]:
        try:
            request = TaskRequest(**definition.parse(args))
            async with host.waits.waiting():
                result = (await host.task(request)).as_dict()
        except (TaskRefused, ToolError) as error:
            result = {"error": str(error)}
        text = json.dumps(result, ensure_ascii=False)
        return {"content": [{"type": "text", "text": text}], "is_error": "error" in result}

    return create_sdk_mcp_server(TASK_SERVER, tools=[task])


class ClaudeRunner(CodingRunner):
    def __init__(self, config: RunnerConfig, host: Host) -> None:
        super().__init__(config, host, "claude-code.jsonl")
        self._turns = 0
        key = first_key_set(KEYS, config.spec.secrets)
        self.secrets = [key] if key else []
        self._meter = Meter(host, uses_gateway=bool(key))
        self._recall = Recall(config.folder)
        self._observer = Observer(host, self._meter, self._recall, self.recorder)
        self._guard = Guard(host, self.recorder)

    async def charge_the_rest(self) -> None:
        await self._meter.flush()

    async def work(self, sandbox: Sandbox, env: Mapping[str, str]) -> Outcome:
        async with self._recall.restored(sandbox) as resuming:
            program = await program_in(sandbox, env, self.config.tools)
            argv = command_line(program, self.config, self.host.budget, self.trusts_project)
            login = {} if self.secrets else login_variables(sandbox.provider)
            env = {**VARIABLES, **env, **QUIET, **login}
            await self.host.emit(Prompt(prompt := self.first_prompt(bool(resuming))))
            process = await sandbox.start(argv + resuming, env=env, stdin=True)
            complaints = await self._see_through(process, prompt)
        if self._guard.exhausted:
            raise self._guard.exhausted
        if (result := self._observer.result) is None:
            return self.failed(f"ended with {await process.wait()}: {complaints}")
        self.terminal_reason = result.get("terminal_reason") or result["subtype"]
        return self._outcome(result)

    async def _see_through(self, process: Process, prompt: str) -> str:
        """Returns the end of its standard error."""
        instructions = self.instructions("after tool calls")
        transport = ProcessTransport(process, self._observer.take_in, instructions)
        talking = asyncio.create_task(self._converse(transport, prompt))
        ending = asyncio.create_task(self.config.log.follow(process.stderr))
        try:
            await asyncio.wait([talking, ending], return_when=asyncio.FIRST_COMPLETED)
            if not transport.error:  # It stores its session as it ends.
                await asyncio.wait([talking, ending], timeout=TERMINATION_GRACE)
        finally:
            await uninterrupted(process.kill())
            await cancel_and_wait(talking, ending)
        if transport.error:
            raise transport.error
        error = None if talking.cancelled() else talking.exception()
        return self.config.log.tail() or str(error or "it gave no result")

    async def _converse(self, transport: ProcessTransport, prompt: str | None) -> None:
        options = ClaudeAgentOptions(
            hooks=self._guard.hooks(),
            can_use_tool=self._guard.confirm,
            mcp_servers={TASK_SERVER: task_server(self.config, self.host)},
            verbatim_prompts=True,  # Or `@path` would read a file, and `/name` run a command.
        )
        async with ClaudeSDKClient(options, transport) as client:
            while prompt:
                await client.query(prompt)
                async for _ in client.receive_response():
                    pass  # The observer has seen it.
                prompt = await self._objection(self._observer.result)

    async def _objection(self, result: Message | None) -> str | None:
        """Claude Code counts turns for each prompt anew, so they are added up here."""
        if not result or result["is_error"] or self._guard.exhausted:
            return None
        self._turns += result["num_turns"]
        objection = await self.host.review(result.get("result") or "")
        if objection and self._turns < self.config.spec.max_steps:
            self._observer.result = None
            await self.host.emit(Prompt(objection))
            return objection
        return None

    def _outcome(self, result: Message) -> Outcome:
        if result["subtype"] == "error_max_turns":
            return self.out_of_steps()
        if result["is_error"]:
            self.host.budget.check()  # It has stopped by itself, or the gateway has refused.
            cause = result.get("result") or "; ".join(result.get("errors") or [result["subtype"]])
            return self.failed(f"failed: {cause}")
        return self.succeeded(result.get("result") or "")

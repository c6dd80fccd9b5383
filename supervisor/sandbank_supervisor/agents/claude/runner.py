"""The runner for Claude Code. All of it runs in the sandbox, and only the key stays outside."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient

from sandbank_agent.cli.hook import hook_settings

from ...events import Prompt
from ...sandboxes import Process, Sandbox
from ...specs.budget import Budget
from ...specs.coding_agents import OWN_TOOLS
from ...specs.tools import RELAY_TOOLS
from ...waiting import cancel_and_wait, first_of, uninterrupted
from ..access import first_key_set
from ..coding import SMALLEST_COST, AgentFailed, CodingRunner
from ..runner import TERMINATION_GRACE, Host, RunnerConfig
from .access import KEYS, QUIET, login_variables, program_in
from .observer import Observer, ReportedUsage
from .saved_session import SavedSession
from .tools import CLI_NAMES, PATIENCE, RELAY_SERVER, TASK_SERVER, Guard, task_server
from .transport import Message, ProcessTransport

VARIABLES = {
    "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # They would be killed at the final answer.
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
        # The guard's hook runs only after tool calls, and so misses turns that mail has caused.
        "max-turns": spec.max_steps,
        # This bounds a model whose price only Claude Code knows.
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


class ClaudeRunner(CodingRunner):
    def __init__(self, config: RunnerConfig, host: Host) -> None:
        super().__init__(config, host, "claude-code.jsonl")
        key = first_key_set(KEYS, config.spec.secrets)
        self.secrets = [key] if key else []
        self._usage = ReportedUsage(host, uses_gateway=bool(key))
        self._saved = SavedSession(config.folder)
        self._observer = Observer(host, self._usage, self._saved, self.recorder)
        self._guard = Guard(host, self.recorder)

    async def charge_the_rest(self) -> None:
        await self._usage.flush()

    async def work(self, sandbox: Sandbox, env: Mapping[str, str]) -> str:
        async with self._saved.restored(sandbox) as resuming:
            prompt = self.first_prompt(bool(resuming))
            program = await program_in(sandbox, env, self.config.tools)
            argv = command_line(program, self.config, self.host.budget, self.trusts_project)
            login = {} if self.secrets else login_variables(sandbox.provider)
            env = {**VARIABLES, **env, **QUIET, **login}
            process = await sandbox.start(argv + resuming, env=env, stdin=True)
            errors = await self._run_to_end(process, prompt)
        if self._guard.exhausted:
            raise self._guard.exhausted
        if (result := self._observer.result) is None:
            raise AgentFailed(f"ended with {await process.wait()}: {errors}")
        self.terminal_reason = result.get("terminal_reason") or result["subtype"]
        if result["subtype"] == "error_max_turns":
            raise self.out_of_steps()
        if result["is_error"]:
            self.host.budget.check()  # A spent budget stops Claude Code with an error too.
            cause = result.get("result") or "; ".join(result.get("errors") or [result["subtype"]])
            raise AgentFailed(f"failed: {cause}")
        return result.get("result") or ""

    async def _run_to_end(self, process: Process, prompt: str) -> str:
        """Converse until Claude Code has ended, and return the end of its standard error."""
        instructions = self.instructions("after tool calls")
        transport = ProcessTransport(process, self._observer.take_in, instructions)
        talking = asyncio.create_task(self._converse(transport, prompt))
        ending = asyncio.create_task(self.config.log.follow(process.stderr))
        try:
            await first_of(talking, ending)
            if not transport.error:  # Claude Code stores its session as it ends.
                await asyncio.wait([talking, ending], timeout=TERMINATION_GRACE)
        finally:
            await uninterrupted(process.kill())
            await cancel_and_wait(talking, ending)
        if transport.error:
            raise transport.error
        error = None if talking.cancelled() else talking.exception()
        return self.config.log.tail() or str(error or "it gave no result")

    async def _converse(self, transport: ProcessTransport, prompt: str | None) -> None:
        """Send the prompt, and then each objection of the review, until an answer passes."""
        options = ClaudeAgentOptions(
            hooks=self._guard.hooks(),
            can_use_tool=self._guard.confirm,
            mcp_servers={TASK_SERVER: task_server(self.config, self.host)},
            verbatim_prompts=True,  # Or `@path` would read a file, and `/name` run a command.
        )
        async with ClaudeSDKClient(options, transport) as client:
            while prompt and self._guard.may_take_step():
                self._observer.result = None
                await self.host.emit(Prompt(prompt))
                await client.query(prompt)
                async for _ in client.receive_response():
                    pass  # The transport has already shown each message to the observer.
                prompt = await self._review(self._observer.result)

    async def _review(self, result: Message | None) -> str | None:
        if not result or result["is_error"] or self._guard.exhausted:
            return None
        return await self.host.review(result.get("result") or "")

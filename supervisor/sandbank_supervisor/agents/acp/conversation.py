"""Prompts an ACP agent until it has an answer and no unread mail, and finds out if it failed."""

import asyncio
import contextlib
import json
from typing import Any, cast

import acp
from acp import schema
from pydantic import ValidationError

from sandbank_agent import SandbankError

from ...events import Prompt
from ...sandboxes import Process, SandboxError
from ...waiting import cancel_and_wait, first_of, uninterrupted
from ..coding import AgentFailed, CodingRunner, charge_up_to
from ..metering import KEY_REFUSED, NO_ANSWER
from ..runner import TERMINATION_GRACE
from .client import Client, ProcessTransport
from .mail import Mail
from .presets import PRESETS, Preset
from .saved_session import SavedSession
from .tools import SERVER, ToolServer

START_TIMEOUT = 120.0
"""Seconds in which an agent must open its session and list our tools."""
CONNECT_PATIENCE = 3.0
"""Seconds for an agent without a preset to start our MCP server. Some start it later, or never."""
LIST_PATIENCE = 15.0
"""Further seconds for such an agent to list the server's tools."""
CANCEL_EVERY = 2.0
"""Seconds between repeated cancellations. An agent ignores one that precedes its turn."""
ANSWER_PATIENCE = 30.0
"""Seconds for which a steer waits for the model's answer, if the agent would forget its turn."""
LONG_CALL = 0.5
"""Seconds after which a tool call is unlikely to end just as its turn is cancelled."""
REPEATED = (
    "Your turn was interrupted, and you may have lost its messages, so they are repeated below. "
    "Your changes to files and the messages that you sent still stand. Check before you redo them."
)
MAIL_ARRIVES = "in a prompt, or after the result of a team tool such as Wait,"
CAPABILITIES = schema.ClientCapabilities(
    # Without notices, Codex puts its warnings into the model's answer.
    session=schema.ClientSessionCapabilities(notices=schema.NoticeCapabilities())
)
STOP_REASONS = {
    "max_tokens": "ran out of tokens before its answer was complete",
    "max_turn_requests": "stopped at its own limit on steps",
    "refusal": "refused to continue",
    "cancelled": "cancelled its own turn",
}


class Conversation:
    """One process of an agent, from the handshake to its last answer."""

    def __init__(
        self,
        runner: CodingRunner,
        preset: Preset | None,
        mail: Mail,
        tools: ToolServer,
        saved: SavedSession,
        earlier_session: str | None,
    ) -> None:
        self._runner, self._host, self._log = runner, runner.host, runner.config.log
        self._preset, self._mail, self._tools, self._saved = preset, mail, tools, saved
        self._earlier_session = earlier_session
        self._session = ""
        self._can_load = self._uses_gateway = False
        self._has_begun = False
        """Whether the session has any output of the model, from this run or an earlier one."""
        self._has_output = self._was_steered = False
        """These two describe the current turn."""
        self._needs_saving = asyncio.Event()
        self._saving = asyncio.Lock()
        self._client = Client(
            runner.config,
            runner.host,
            runner.recorder,
            withholds_tools=bool(preset),
            on_model_output=self._note_output,
            on_call_ended=self._needs_saving.set,
        )
        tools.before_call = self._client.note_tool_call
        self._meter = self._host.access.meter
        self._meter.before_request = self._note_request

    async def hold(self, process: Process, folder: str, servers: list[Any]) -> str:
        """Return the agent's answer, or raise AgentFailed or BudgetExhausted.

        The agent's process has ended by then.
        """
        transport = ProcessTransport(process, self._client, self._log.output)
        self._agent = acp.connect_to_agent(cast(acp.Client, self._client), transport)
        talking = asyncio.create_task(self._talk(folder, servers))
        stopping = asyncio.create_task(self._meter.is_hopeless.wait())
        ending = asyncio.create_task(self._log.follow(process.stderr))
        ending.add_done_callback(lambda _: self._tools.stop_waiting())
        saving = asyncio.create_task(self._keep_saving())
        try:
            await first_of(talking, stopping, saving)
            if talking.done():
                return talking.result()
            if saving.done():
                saving.result()
            self._check_model()
            raise AgentFailed(f"failed, because {KEY_REFUSED}")
        except ConnectionError:
            if transport.error:
                raise transport.error from None
            await first_of(ending, timeout=TERMINATION_GRACE)
            await process.kill()
            raise AgentFailed(f"ended with {await process.wait()}: {self._log.tail()}") from None
        except acp.RequestError as error:
            self._check_model()
            raise AgentFailed(f"failed: {_explain(error)}") from None
        except ValidationError as error:
            raise AgentFailed(f"gave an answer that the protocol does not allow: {error}") from None
        finally:
            await uninterrupted(self._close(process, ending, talking, stopping, saving))

    async def _close(
        self, process: Process, ending: asyncio.Task[None], *tasks: asyncio.Task[Any]
    ) -> None:
        try:
            await cancel_and_wait(*tasks)
            await self._agent.close()
            if self._runner.terminal_reason == "completed":  # It may store its session as it ends.
                await first_of(ending, timeout=TERMINATION_GRACE)
        finally:
            with contextlib.suppress(SandboxError):
                await process.kill()
            await cancel_and_wait(ending)
        await self._client.end_turn()
        await self._charge_reported()
        with contextlib.suppress(SandbankError):  # An unacknowledged message is delivered again.
            await self._save()

    # Starting

    async def _open_session(self, folder: str, servers: list[Any]) -> bool:
        """Returns whether the agent has loaded its earlier session."""
        agent, preset = self._agent, self._preset
        hello = await agent.initialize(acp.PROTOCOL_VERSION, CAPABILITIES)
        if hello.protocol_version != acp.PROTOCOL_VERSION:
            raise AgentFailed(
                f"speaks version {hello.protocol_version} of the protocol, and Sandbank speaks "
                f"version {acp.PROTOCOL_VERSION}"
            )
        is_codex = hello.agent_info and hello.agent_info.name == PRESETS["codex"].package
        if is_codex and self._runner.config.spec.asks_permission:
            raise AgentFailed(
                "is Codex, which runs commands without asking for permission. Remove "
                "`asks_permission` and any restriction of its own tools, or choose another agent"
            )
        abilities = hello.agent_capabilities or schema.AgentCapabilities()
        self._can_load = bool(abilities.load_session)
        options = preset.session_options if preset else {}
        if self._earlier_session and self._can_load:
            try:
                await agent.load_session(folder, self._earlier_session, servers, **options)
            except acp.RequestError as error:
                self._log.note(f"the agent could not load its earlier session: {_explain(error)}")
            else:
                self._session = self._earlier_session
        if not (is_loaded := bool(self._session)):
            opened = await agent.new_session(folder, mcp_servers=servers, **options)
            self._session = opened.session_id
        if abilities.session_capabilities and abilities.session_capabilities.title:
            with contextlib.suppress(acp.RequestError):  # Otherwise a model is paid for a title.
                await agent.set_session_title(self._session, self._runner.config.name)
        return is_loaded

    async def _await_tools(self) -> None:
        """Agents start MCP servers in the background, so a first prompt could miss the tools."""
        if self._preset:
            await self._tools.is_listed.wait()
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._tools.is_connected.wait(), CONNECT_PATIENCE)
            await asyncio.wait_for(self._tools.is_listed.wait(), LIST_PATIENCE)

    # Prompting

    async def _talk(self, folder: str, servers: list[Any]) -> str:
        runner, inbox = self._runner, self._mail.inbox
        try:
            async with asyncio.timeout(START_TIMEOUT):
                self._has_begun = await self._open_session(folder, servers)
                if servers:
                    await self._await_tools()
        except TimeoutError:
            step = "list the relay tools" if self._session else "open a session"
            late = f"did not {step} within {START_TIMEOUT:g} s: {self._log.tail()}"
            raise AgentFailed(late.removesuffix(": ")) from None
        runner.recorder.session_id = self._session
        instructions = runner.instructions(MAIL_ARRIVES)
        if servers:  # Codex shows some models no MCP tool until they look for it.
            instructions += f"\n\nThe MCP server `{SERVER}` has: {', '.join(self._tools.tools)}."
        prompt = [instructions, runner.first_prompt(self._has_begun)]
        await self._host.emit(Prompt(prompt[-1]))
        answer = ""
        for _ in range(runner.config.spec.max_steps):
            self._host.budget.check()
            prompt = await self._take_turn(prompt)
            if self._was_steered:
                continue
            answer = self._client.answer.strip() or answer
            if inbox.late_calls:
                async with self._host.waits.waiting():
                    await inbox.until(lambda: inbox.unread or not inbox.late_calls)
            if await inbox.has_mail():
                continue
            if problem := self._client.why_commands_fail:
                raise AgentFailed(f"could not run any command: {problem}")
            if not self._has_begun:  # Gemini CLI ends so if its model's answer was blocked.
                silent = f"ended its turn with no answer and no tool call: {self._log.tail()}"
                raise AgentFailed(silent.removesuffix(": "))
            if objection := await self._host.review(answer):
                await self._host.emit(Prompt(objection))
                prompt = [objection]
            elif not await inbox.has_mail():  # Mail may have come during the check.
                runner.terminal_reason = "completed"
                return answer
        raise runner.out_of_steps()

    async def _take_turn(self, prompt: list[str]) -> list[str]:
        """Send `prompt` and any new messages. Returns the texts to repeat after a steer."""
        mail = self._mail
        texts = [*prompt, *await mail.hand_over(with_steers=True)]
        self._runner.recorder.store({"role": "user", "content": "\n\n".join(texts)})
        self._has_output = self._was_steered = may_have_forgotten = False
        self._client.begin_turn()
        blocks: list[Any] = [schema.TextContentBlock(type="text", text=text) for text in texts]
        turn = asyncio.create_task(self._agent.prompt(self._session, blocks))
        steer = asyncio.create_task(mail.inbox.until(mail.has_steer))
        try:
            await first_of(turn, steer)
            if not turn.done() and steer.result():
                may_have_forgotten = await self._interrupt(turn)
        finally:
            await cancel_and_wait(turn, steer)
        await self._client.end_turn()
        # Some agents answer a cancellation with an error, or as if the turn had been completed.
        if not self._was_steered:
            reason = turn.result().stop_reason
            self._check_model()
            if self._preset and self._meter.awaits_answer:  # The agent has given up waiting.
                raise AgentFailed(f"failed, because {NO_ANSWER}")
            if reason != "end_turn":
                self._runner.terminal_reason = reason
                raise AgentFailed(STOP_REASONS[reason])
        elif isinstance(turn.exception(), ConnectionError):
            turn.result()
        await self._charge_reported()
        to_repeat = []
        if self._was_steered and not self._has_output:
            to_repeat = prompt
        elif may_have_forgotten:
            to_repeat = [*dict.fromkeys([REPEATED, *prompt]), *mail.read_in_this_turn()]
        mail.note_turn_ended(was_cancelled=self._was_steered)
        await self._save()
        return to_repeat

    async def _interrupt(self, turn: asyncio.Task[Any]) -> bool:
        """Cancel the turn, unless it ends first. Returns whether the agent may have dropped it."""
        client, preset = self._client, self._preset
        if is_forgetful := bool(preset and preset.forgets_cancelled_turn):
            # The agent asks before each call, so holding its requests stops all further calls.
            client.hold_requests()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_PATIENCE):
                    while not (turn.done() or client.is_asking or client.longest_call > LONG_CALL):
                        await first_of(turn, timeout=LONG_CALL / 10)
        may_forget = is_forgetful and not (turn.done() or client.is_asking)
        while not turn.done():
            self._was_steered = True
            await self._agent.cancel(self._session)
            client.cancel_requests()
            await first_of(turn, timeout=CANCEL_EVERY)
        return may_forget

    # The model

    def _note_request(self) -> None:
        self._host.begin_step()
        self._uses_gateway = True
        self._mail.note_model_request()

    def _note_output(self) -> None:
        if not self._meter.failure:  # Some agents show an error as if their model had written it.
            self._has_begun = self._has_output = True
            self._mail.note_model_output()
            if self._mail.read:
                self._needs_saving.set()

    def _check_model(self) -> None:
        """Raise if the agent's last request failed. Some agents then end their turn as usual."""
        if self._meter.exhausted:
            raise self._meter.exhausted
        if failure := self._meter.failure:
            raise AgentFailed(f"failed, because {failure}")

    async def _charge_reported(self) -> None:
        """An agent that reaches its model without the gateway is charged what it reports."""
        if self._uses_gateway or not (report := self._client.reported_usage):
            return
        tokens = report.cumulative_usage or schema.CumulativeUsage(total_tokens=0)
        outputs = tokens.output_tokens or 0
        cost = report.cost.amount if report.cost and report.cost.currency == "USD" else 0
        await charge_up_to(self._host, tokens.total_tokens - outputs, outputs, cost)

    # Resuming

    async def _keep_saving(self) -> None:
        while await self._needs_saving.wait():
            self._needs_saving.clear()
            await self._save()

    async def _save(self) -> None:
        """Save the agent's session, and only then acknowledge the messages that it contains."""
        async with self._saving:
            letters = list(self._mail.read)
            if self._can_load and self._has_begun:
                await self._saved.save(self._session)
            await self._mail.acknowledge(letters)


def _explain(error: acp.RequestError) -> str:
    return f"{error} {json.dumps(error.data)}" if error.data else str(error)

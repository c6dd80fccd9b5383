"""The runner for a model. The loop and the key stay here, and only tools run in the sandbox."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any, cast
from weakref import WeakKeyDictionary

from pydantic import BaseModel, Field
from pydantic_ai import Agent, StructuredDict, ToolOutput, UsageLimits
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import AgentRunError, ModelAuthenticationError, UserError
from pydantic_ai.messages import repair_messages
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from sandbank_agent import AsyncClient
from sandbank_agent.wire import dumps

from ...errors import SupervisorError
from ...events import Prompt
from ...policy import Policy
from ...sandboxes import Sandbox
from ...specs.budget import Budget
from ..context import CompactionError, Instructions, context_capabilities, gather
from ..inbox import Inbox
from ..runner import ConversationRunner, Host, Outcome, RunnerConfig
from ..tools.output import encodable
from .agent_tools import AgentTools
from .check import explain_refused_key, load_model
from .hooks import Steps
from .memory import Memory
from .mistakes import RepeatedFailures, WholeResponses, whole_answer
from .own_tools import open_own_tools
from .requests import MeteredModel, retries
from .transcript import Transcript


class GivingUp(BaseModel):
    reason: str = Field(description="Why you cannot do the work.")


FAIL = ToolOutput(GivingUp, name="Fail", description="End your work as a failure.")
"""Fail changes nothing, so every model has it, whatever its `tools` and its policy."""


def _result_tool(schema: Mapping[str, Any] | None) -> list[Any]:
    """A model may give an object through a tool. Any other typed result is JSON in its answer."""
    if schema is None or schema.get("type") != "object":
        return []
    try:
        shape = StructuredDict(dict(schema))
    except UserError:  # The schema refers to itself, which tool schemas cannot.
        return []
    description = "End your work, with this as your result."
    return [ToolOutput(shape, name="final_result", description=description, strict=False)]


MALFORMED = 5
"""How often in a row a model may get one tool's call wrong, or say nothing."""
MORE_MAIL = "New messages have arrived. Handle them, and then give your whole answer again."
POLL = 0.25
"""Seconds between two checks of whether the background Tasks have ended."""
CONNECTION_SETTINGS = ("extra_headers", "extra_body", "timeout", "service_tier")

_models: WeakKeyDictionary[Budget, dict[str, Model]] = WeakKeyDictionary()
"""The agents of one session, which have one budget, share a model's client and its connections."""


class ModelRunner(ConversationRunner):
    has_token_in_sandbox = False  # A token would let the shell bypass the policy on relay tools.
    reports_every_wait = True
    saves_conversation = True

    def __init__(self, config: RunnerConfig, host: Host) -> None:
        super().__init__(config, host)
        self._redact = config.log.redactor.redact
        self._memory = None
        if config.memory:
            recalled = config.memories_recalled
            self._memory = Memory(config.memory, config.folder.name, recalled, self._redact)

    async def run(self, sandbox: Sandbox, env: Mapping[str, str]) -> Outcome:
        prompt = str(self.config.spec.prompt)
        await self.host.emit(Prompt(prompt))
        spec = self.config.spec
        # Summaries and web pages go to the same server, but must not be cut short by its settings.
        common: Any = {k: v for k, v in spec.model_settings.items() if k in CONNECTION_SETTINGS}
        model = MeteredModel(await self._model(cast("str | Model", spec.model)), self.host, common)
        async with model, self.host.client() as client:
            try:
                answer = await self._converse(model, sandbox, env, client)
            except (AgentRunError, UserError, CompactionError) as error:
                # Status 403 can have other causes than the key, such as a guardrail.
                is_forbidden = getattr(error, "status_code", None) == 403
                if isinstance(error, ModelAuthenticationError) and not is_forbidden:
                    return self.failed(explain_refused_key(spec.model, error))
                return self.failed(f"the model failed: {error}")
        if isinstance(answer, GivingUp):
            return self.failed(f"the model gave up: {answer.reason}")
        outcome = self.succeeded(answer)
        if self._memory:
            try:
                await self._memory.note_run(prompt, self.output())
            except SupervisorError as error:
                self.config.log.note(f"this run could not be saved to the agent's memory: {error}")
        return outcome

    async def _model(self, model: str | Model) -> Model:
        if isinstance(model, str):
            loaded = _models.setdefault(self.host.budget.root, {})
            model = loaded.get(model) or loaded.setdefault(model, await load_model(model))
        return model

    async def _converse(
        self, model: Model, sandbox: Sandbox, env: Mapping[str, str], client: AsyncClient
    ) -> str | GivingUp:
        config, host = self.config, self.host
        options = config.spec.context_options
        if options and options.summarizer_model:
            summarizer = MeteredModel(await self._model(options.summarizer_model), host)
            options = options.model_copy(update={"summarizer_model": summarizer})
        transcript = Transcript(config.folder / "conversation.jsonl", config.log.redactor)
        self.transcript = transcript.path
        inbox = Inbox(client, sandbox)
        tools = AgentTools(config, host, sandbox, client, inbox, model, self._memory)
        memories = await self._memory.recall(str(config.spec.prompt)) if self._memory else ""
        async with (
            contextlib.aclosing(tools),
            inbox.listening(),
            contextlib.AsyncExitStack() as stack,
        ):
            own_tools = await open_own_tools(config, sandbox, env, tools.tools, stack)
            context, _ = await asyncio.gather(
                self._gather_context(sandbox), asyncio.to_thread(transcript.load)
            )
            agent = Agent[None, str | GivingUp](
                model,
                name=config.name,
                instructions=tools.instructions(context, memories),
                toolsets=[tools.toolset(context, own_tools)],
                model_settings=cast("ModelSettings", config.spec.model_settings),
                output_type=[str, FAIL, *_result_tool(config.spec.schema_of_result)],
                retries=MALFORMED,
                capabilities=[
                    Steps(host, inbox, transcript, self.texts, tools.tools),
                    WholeResponses(),  # Responses pass through this list from its end.
                    RepeatedFailures(),
                    *retries(host),
                    *context_capabilities(options, summarizer_capabilities=retries(host)),
                    *await self._code_mode(),
                ],
            )
            agent.output_validator(whole_answer)
            history = repair_messages(transcript.messages)
            prompt = encodable(self.first_prompt(bool(history)))
            while True:
                unlimited = UsageLimits(request_limit=None)  # `Steps` enforces `max_steps`.
                result = await agent.run(prompt, message_history=history, usage_limits=unlimited)
                if isinstance(result.output, GivingUp):
                    return result.output
                prompt, history = MORE_MAIL, result.all_messages()
                if not await self._more_to_read(inbox):
                    output = result.output
                    answer = output if isinstance(output, str) else dumps(output).decode()
                    if objection := await host.review(answer):
                        tools.tools.files_changed()
                        prompt = objection
                    elif not inbox.unread:  # Mail may have come during a check.
                        return answer

    async def _gather_context(self, sandbox: Sandbox) -> Instructions:
        config, policy = self.config, self.config.spec.policy or Policy()
        may_import = partial(policy.reads_freely, root=sandbox.workdir)
        context = await gather(sandbox, options=config.spec.context_options, may_import=may_import)
        for problem in context.problems:
            config.log.note(problem)
            # Without the agent's own folder, the warnings of several agents are the same.
            config.warn(self._redact(problem.replace(f"{sandbox.workdir}/", "")))
        return context

    async def _code_mode(self) -> list[AbstractCapability[Any]]:
        if not self.config.spec.code_mode:
            return []
        module = await asyncio.to_thread(import_module, ".code_mode", __package__)
        return cast("list[AbstractCapability[Any]]", module.code_mode(MALFORMED))

    async def _more_to_read(self, inbox: Inbox) -> bool:
        """Waits for background calls after a final answer, and returns whether there is mail."""
        async with self.host.waits.waiting("mail"):
            while (self.host.has_background_tasks or inbox.late_calls) and not inbox.unread:
                await inbox.until(lambda: inbox.unread, POLL)
        return await inbox.has_mail()

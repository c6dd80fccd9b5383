"""Keeping a conversation within the model's window: pruning, compaction, cutting and status."""

import bisect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, Caching
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelContextWindowExceededError,
    ModelRequestRejectedError,
    RetryModelRequest,
    UnexpectedModelBehavior,
)
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.tools import ToolDefinition
from pydantic_ai_harness.compaction import (
    DEFAULT_CONTEXT_WINDOW,
    ClearToolResults,
    SummarizingCompaction,
    compact_now,
    estimate_context_tokens,
    estimate_message_tokens,
    estimate_token_count,
    is_pinned,
    pin,
    resolve_context_window,
)

from sandbank_agent.quoting import cut

from ...errors import SupervisorError
from ...specs.agent import ContextOptions

MIN_SAVING = 20_000
"""Tokens that pruning must save to be worth invalidating the prompt cache."""
PROTECTED_TURNS = 3
RECENT_SHARE, SKILLS_SHARE = 0.4, 0.25
"""How much of the window the recent messages, and the loaded skills, may fill after a summary."""
MAX_OVERFLOWS = 5
"""How often one request is made smaller after the provider has refused it as too long."""
SHORTEST_CUT = 400
"""No text is cut to fewer characters."""
CUT_NOTE = "[This was cut to fit your context window. If you need more, ask for less at a time.]"
CHARACTERS_IN_TOKEN = 4
TOKENS_IN_IMAGE = 1600
GPT_OUTPUT_RESERVE = 128_000
"""GPT-5 and its successors keep this much of their window for output, however little is used."""
NEARLY_FULL = 0.85
NOTICES = (
    (NEARLY_FULL, "critical", "Finish your current step, and say what is done and what is left."),
    (0.7, "high", "There is still room: do not hurry or cut corners."),
)
"""What the model is told once its window is this full."""

# pydantic-ai recognises the large providers' errors. This adds llama.cpp, LM Studio and proxies.
_TOO_LONG = re.compile(r"context (size|length|window|limit)|request_too_large", re.IGNORECASE)

Messages = list[ModelMessage]
Measure = Callable[[Messages], float]


class CompactionError(SupervisorError):
    """The conversation is too long, and could not be made to fit."""


def context_capabilities(
    options: ContextOptions | None = None,
    *,
    summarizer_capabilities: Sequence[AbstractCapability[Any]] = (),
) -> list[AbstractCapability[Any]]:
    """For `Agent(capabilities=...)`. `summarizer_capabilities` apply to summary requests."""
    options = options or ContextOptions()
    window = _Window(options, summarizer_capabilities)
    return [Caching(), window] if options.prompt_cache else [window]


@dataclass
class _Window(AbstractCapability[Any]):
    """Makes each request fit the window, and assumes a smaller window after a refusal.

    pydantic-ai's `compact_history` hook is not enough here. It resends only once, although a
    window of unknown size takes several tries. It also needs a summary, which cannot shrink the
    latest turn.
    """

    options: ContextOptions
    summarizer_capabilities: Sequence[AbstractCapability[Any]]
    learned_sizes: dict[str, int] = field(default_factory=dict)
    """For each model that has refused a request, a size that should fit. All runs share it."""
    _tool_tokens: int = 0
    _undercount: float = 1.0
    """The provider's count divided by our estimate."""
    _overflows: int = 0
    """How often the provider has refused the current step's request."""

    async def for_run(self, ctx: RunContext[Any]) -> "_Window":
        return replace(self)

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        sent = [(tool.name, tool.description, tool.parameters_json_schema) for tool in tool_defs]
        self._tool_tokens = len(json.dumps(sent)) // CHARACTERS_IN_TOKEN
        return tool_defs

    async def process_history(self, ctx: RunContext[Any], messages: Messages) -> Messages:
        self._overflows = 0
        self._undercount = max(1, estimate_context_tokens(messages) / self._estimate(messages))
        if self.options.prune:
            messages = await self._pruned(messages, ctx)
        messages = await self._fitted(messages, ctx)
        return _with_status_notice(messages, self._tokens(messages) / self._size(ctx))

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        if not _is_overflow(error):
            raise error
        refused = list(ctx.messages)
        self._overflows += 1
        # Usually the conversation has only just outgrown the window. If not, halve the guess.
        share = 0.9 if self._overflows == 1 else 0.5
        size = min(self._size(ctx), int(share * self._tokens(refused)))
        self.learned_sizes[ctx.model.model_id] = max(size, 1)
        if self._overflows <= MAX_OVERFLOWS:
            ctx.messages[:] = await self._fitted(refused, ctx)
        if ctx.messages == refused:
            raise CompactionError(
                "the context window is too small even for the prompt, the instructions and the "
                f"tools. Shorten them, or use fewer tools. The provider said: {error}"
            ) from error
        raise RetryModelRequest

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._overflows:  # Each attempt starts from the messages that the step began with.
            request_context.messages = list(ctx.messages)
        return request_context

    def _size(self, ctx: RunContext[Any]) -> int:
        size = self.options.max_tokens or _input_limit(_model_of(ctx))
        return min(size, self.learned_sizes.get(ctx.model.model_id, size))

    def _estimate(self, messages: Messages) -> int:
        parts = (part for message in messages for part in message.parts)
        images = sum(len(part.files) for part in parts if isinstance(part, ToolReturnPart))
        return 1 + estimate_token_count(messages) + images * TOKENS_IN_IMAGE + self._tool_tokens

    def _tokens(self, messages: Messages) -> float:
        return self._estimate(messages) * self._undercount

    async def _fitted(self, messages: Messages, ctx: RunContext[Any]) -> Messages:
        limit = self.options.compaction_threshold * self._size(ctx)
        if self._tokens(messages) >= limit:
            messages = await self._compacted(messages, ctx)
            # A low threshold asks for early summaries, and not for results that are cut.
            room = max(limit, NEARLY_FULL * self._size(ctx))
            messages = _cut_to_fit(messages, room, self._tokens)
        return messages

    async def _pruned(self, messages: Messages, ctx: RunContext[Any]) -> Messages:
        protected = turns = tokens = 0
        for message in reversed(messages):
            turns += isinstance(message, ModelRequest)
            tokens += estimate_token_count([message])
            if turns > PROTECTED_TURNS and tokens > self.options.target_tokens:
                break
            protected += sum(isinstance(part, ToolReturnPart) for part in message.parts)
        pruner = ClearToolResults[Any](
            keep_pairs=protected, min_clear_tokens=MIN_SAVING, exclude_tools=frozenset({"Skill"})
        )
        return await _apply(pruner, messages, ctx)

    async def _compacted(self, messages: Messages, ctx: RunContext[Any]) -> Messages:
        size = self._size(ctx)
        start = self._start_of_recent(messages, RECENT_SHARE * size)
        if not any(isinstance(message, ModelResponse) for message in messages[:start]):
            return messages  # Only the task and the last summary are old, so nothing would shrink.
        writer = _Sized(self.options.summarizer_model or _model_of(ctx))
        full = _input_limit(writer.wrapped) if self.options.summarizer_model else size
        writer.size = int(NEARLY_FULL * full)
        summarizer = SummarizingCompaction[Any](
            writer,
            keep_messages=len(messages) - start,
            summarization_capabilities=self.summarizer_capabilities,
        )
        failures = overflows = 0
        while failures < 2 and overflows <= MAX_OVERFLOWS:
            try:
                compacted = await _apply(summarizer, messages, ctx)
            except (ModelAPIError, UnexpectedModelBehavior) as error:
                failure = error
                if _is_overflow(error):  # With a smaller window, it summarises in several parts.
                    overflows += 1
                    writer.size = min(writer.size, estimate_token_count(messages)) // 2
                else:
                    failures += 1
            else:
                return _with_essentials(compacted, messages, SKILLS_SHARE * size)
        raise CompactionError(
            f"the context window is full, and no summary could be written: {failure}"
        )

    def _start_of_recent(self, messages: Messages, room: float) -> int:
        """The index of the first message that a summary leaves whole.

        The protected messages are kept as far as they fit in `room`. The first of them is always
        a response, so that tool calls stay with their results.
        """
        responses = [n for n, each in enumerate(messages) if isinstance(each, ModelResponse)]
        wanted = len(messages) - self.options.protect_recent_messages
        first = max(0, bisect.bisect_right(responses, wanted) - 1)
        sizes = estimate_message_tokens(messages)
        fitting = (n for n in responses[first:] if sum(sizes[n:]) <= room)
        return next(fitting, responses[-1] if responses else 0)


class _Sized(WrapperModel):
    """Tells the summarizer the size that we assume, so that its own requests fit too."""

    size = DEFAULT_CONTEXT_WINDOW

    @property
    def context_window(self) -> int:
        return self.size


def _model_of(ctx: RunContext[Any]) -> Model:
    assert isinstance(ctx.model, Model)
    return ctx.model


def _input_limit(model: Model) -> int:
    window = resolve_context_window(model) or DEFAULT_CONTEXT_WINDOW
    reserves_output = "gpt-" in model.model_name and window >= 400_000
    return window - GPT_OUTPUT_RESERVE if reserves_output else window


def _is_overflow(error: Exception) -> bool:
    return isinstance(error, ModelContextWindowExceededError) or (
        isinstance(error, ModelRequestRejectedError) and bool(_TOO_LONG.search(str(error)))
    )


async def _apply(
    strategy: AbstractCapability[Any], messages: Messages, ctx: RunContext[Any]
) -> Messages:
    model = _model_of(ctx)
    return await compact_now(strategy, messages, model=model, deps=ctx.deps, usage=ctx.usage)


def _task_in(messages: Messages) -> UserPromptPart | None:
    return next((part for part in messages[0].parts if isinstance(part, UserPromptPart)), None)


def _with_essentials(compacted: Messages, before: Messages, room_for_skills: float) -> Messages:
    """Puts the first user message and the loaded skills back, word for word, after a summary."""
    first, *rest = compacted
    if not isinstance(first, ModelRequest):
        return compacted
    kept = [part for message in compacted for part in message.parts]
    task = _task_in(before)
    added = [task] if task and task not in kept else []
    pins = [part for part in kept if isinstance(part, UserPromptPart) and is_pinned(part)]
    for part in reversed([part for message in before for part in message.parts]):
        if isinstance(part, ToolReturnPart) and part.tool_name == "Skill" and part not in kept:
            skill = pin(f"A skill that you loaded: {part.model_response_str()}", source="tool")
            if estimate_token_count([ModelRequest([*pins, skill])]) > room_for_skills:
                skill = pin("A skill that you loaded was dropped to save room.", source="tool")
            if all(skill.content != each.content for each in pins):
                pins.append(skill)  # From now on, the summarizer keeps it by itself.
                added.append(skill)
    return [replace(first, parts=[*first.parts, *added]), *rest]


def _cut_to_fit(messages: Messages, room: float, tokens: Measure) -> Messages:
    """Cuts all long texts, except the first user message, to the greatest length that fits."""
    if tokens(messages) < room:
        return messages
    task = _task_in(messages)

    def cut_to(length: int) -> Messages:
        def parts_of(message: ModelMessage) -> Any:
            return [part if part is task else _cut_part(part, length) for part in message.parts]

        return [replace(message, parts=parts_of(message)) for message in messages]

    lengths = range(SHORTEST_CUT, int(room) * 2 * CHARACTERS_IN_TOKEN + SHORTEST_CUT + 1, 200)
    fitting = bisect.bisect_left(lengths, room, key=lambda length: tokens(cut_to(length)))
    return cut_to(lengths[max(0, fitting - 1)])


def _cut_part(part: Any, length: int) -> Any:
    def shortened(text: str) -> str:
        return f"{cut(text.removesuffix(CUT_NOTE), length)}\n{CUT_NOTE}"

    # A text that was cut before is longer than `length` by its note, and is not cut again.
    longest = length + 2 * len(CUT_NOTE)
    match part:
        case ToolReturnPart():
            text = part.model_response_str()
            if len(text) + len(part.files) * TOKENS_IN_IMAGE * CHARACTERS_IN_TOKEN > longest:
                return replace(part, content=shortened(text))
        case ToolCallPart() if len(text := part.args_as_json_str()) > 2 * longest:
            return replace(part, args={"arguments": shortened(text)})
        case TextPart(content=text) | UserPromptPart(content=str(text)) if len(text) > longest:
            return replace(part, content=shortened(text))
    return part


def _with_status_notice(messages: Messages, fullness: float) -> Messages:
    """Warn the model once at each level. A user message does not invalidate the prompt cache."""
    reached = [(level, advice) for share, level, advice in NOTICES if fullness >= share]
    last = messages[-1]
    if not reached or not isinstance(last, ModelRequest):
        return messages
    level, advice = reached[0]
    notice = f'<context_status level="{level}">{advice}</context_status>'
    parts = (part for message in messages for part in message.parts)
    if any(isinstance(part, UserPromptPart) and part.content == notice for part in parts):
        return messages
    return [*messages[:-1], replace(last, parts=[*last.parts, UserPromptPart(notice)])]

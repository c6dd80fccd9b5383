"""Keeping a conversation within the model's window: pruning, compaction and status."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, Caching
from pydantic_ai.exceptions import ModelAPIError, UnexpectedModelBehavior
from pydantic_ai.messages import ModelMessage, ModelRequest, ToolReturnPart, UserPromptPart
from pydantic_ai.models import Model
from pydantic_ai_harness.compaction import (
    DEFAULT_CONTEXT_WINDOW,
    ClearToolResults,
    SummarizingCompaction,
    compact_now,
    estimate_context_tokens,
    estimate_token_count,
    resolve_context_window,
)

from ...errors import SupervisorError
from ...specs.agent import ContextOptions

MIN_SAVING = 20_000
"""Tokens that pruning must save to be worth invalidating the prompt cache."""
PROTECTED_TURNS = 3
LEVELS = {"critical": 0.85, "high": 0.7, "elevated": 0.5, "comfortable": 0.0}
ADVICE = {
    "high": "There is still room: do not hurry or cut corners.",
    "critical": "Finish the step that you are on, and say what is done and what is left.",
}


class CompactionError(SupervisorError):
    """The conversation is too long, and no summary of it could be written."""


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
    options: ContextOptions
    summarizer_capabilities: Sequence[AbstractCapability[Any]]

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        size = (
            self.options.max_tokens or resolve_context_window(ctx.model) or DEFAULT_CONTEXT_WINDOW
        )
        # Dropping messages does not reduce what else the provider counts, such as tool schemas.
        extra = estimate_context_tokens(messages) - estimate_token_count(messages)

        def fullness() -> float:
            return (estimate_token_count(messages) + extra) / size

        if self.options.prune:
            messages = await self._pruned(messages, ctx)
        if fullness() >= self.options.compaction_threshold:
            messages = await self._compacted(messages, ctx)
        return _with_status_notice(messages, fullness())

    async def _pruned(
        self, messages: list[ModelMessage], ctx: RunContext[Any]
    ) -> list[ModelMessage]:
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

    async def _compacted(
        self, messages: list[ModelMessage], ctx: RunContext[Any]
    ) -> list[ModelMessage]:
        # With only the task and the last summary before the protected end, nothing would shrink.
        if len(messages) <= self.options.protect_recent_messages + 2:
            return messages
        summarizer = SummarizingCompaction[Any](
            self.options.summarizer_model,
            keep_messages=self.options.protect_recent_messages,
            summarization_capabilities=self.summarizer_capabilities,
        )
        for _ in range(2):
            try:
                return _with_task(await _apply(summarizer, messages, ctx), messages)
            except (ModelAPIError, UnexpectedModelBehavior) as error:
                failure = error
        raise CompactionError(f"the context is full, and two summaries failed: {failure}")


async def _apply(
    strategy: AbstractCapability[Any], messages: list[ModelMessage], ctx: RunContext[Any]
) -> list[ModelMessage]:
    assert isinstance(ctx.model, Model)
    return await compact_now(strategy, messages, model=ctx.model, deps=ctx.deps, usage=ctx.usage)


def _with_task(compacted: list[ModelMessage], before: list[ModelMessage]) -> list[ModelMessage]:
    """The first user message stays word for word, behind the summary."""
    task = next((part for part in before[0].parts if isinstance(part, UserPromptPart)), None)
    first, *rest = compacted
    if task is None or task in first.parts or not isinstance(first, ModelRequest):
        return compacted
    return [replace(first, parts=[*first.parts, task]), *rest]


def _with_status_notice(messages: list[ModelMessage], fullness: float) -> list[ModelMessage]:
    """Warn the model once at each level. A user message does not invalidate the prompt cache."""
    level = next((name for name, start in LEVELS.items() if fullness >= start), "comfortable")
    last = messages[-1]
    if level not in ADVICE or not isinstance(last, ModelRequest):
        return messages
    notice = f'<context_status level="{level}">{ADVICE[level]}</context_status>'
    parts = (part for message in messages for part in message.parts)
    if any(isinstance(part, UserPromptPart) and part.content == notice for part in parts):
        return messages
    return [*messages[:-1], replace(last, parts=[*last.parts, UserPromptPart(notice)])]

import json

import pytest
from pydantic_ai import Agent
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.usage import RequestUsage
from pydantic_ai_harness.compaction import estimate_token_count

from sandbank_supervisor.agents.context import CompactionError, ContextOptions, context_capabilities
from support.canned import canned


async def converse(steps, tokens, width=1, **options):
    """The parts of each request that a model gets, whose tool returns `tokens` each time."""
    requests = []

    async def model(messages, info):
        requests.append([part for message in messages for part in message.parts])
        calls = [ToolCallPart("read", {}) for _ in range(width)]
        usage = RequestUsage(input_tokens=estimate_token_count(messages))
        return ModelResponse(calls if len(requests) <= steps else [TextPart("done")], usage=usage)

    async def read():
        return "word" * tokens

    capabilities = context_capabilities(ContextOptions(**options))
    await Agent(FunctionModel(model), tools=[read], capabilities=capabilities).run("the task")
    return requests


def contents(parts, kind):
    return [part.content for part in parts if part.part_kind == kind]


def summarizer(prompts, failures=0):
    async def model(messages, info):
        prompts.append(messages[-1].parts[-1].content)
        if len(prompts) <= failures:
            raise ModelHTTPError(500, "summarizer")
        return ModelResponse([TextPart(f"summary-{len(prompts)}")])

    return FunctionModel(model)


async def test_compaction_folds_the_old_summary_and_keeps_calls_with_results():
    prompts = []
    options = {"max_tokens": 10_000, "protect_recent_messages": 3}
    requests = await converse(20, 1000, summarizer_model=summarizer(prompts, 1), **options)
    assert 3 <= len(prompts) <= 4 and "summary-2" in prompts[2]
    texts = [str(getattr(part, "content", "")) for part in requests[-1]]
    [summary] = [text for text in texts if "summary-" in text]
    assert f"summary-{len(prompts)}" in summary
    for parts in requests:
        assert len(contents(parts, "tool-return")) <= 8
        assert "the task" in contents(parts, "user-prompt")
        calls, results = (
            [part.tool_call_id for part in parts if part.part_kind == kind]
            for kind in ("tool-call", "tool-return")
        )
        assert calls == results


async def test_compaction_gives_up_after_two_tries():
    prompts = []
    with pytest.raises(CompactionError, match="500"):
        await converse(20, 1000, max_tokens=10_000, summarizer_model=summarizer(prompts, 9))
    assert len(prompts) == 2


async def test_each_level_is_announced_once():
    requests = await converse(9, 1000, max_tokens=10_000, compaction_threshold=1)
    assert contents(requests[6], "user-prompt") == ["the task"]
    _, high, critical = contents(requests[-1], "user-prompt")
    assert "do not hurry" in high and "Finish" in critical


async def test_pruning_waits_until_it_saves_enough():
    requests = await converse(7, 9000, prune=True)
    whole = [sum(len(text) > 99 for text in contents(parts, "tool-return")) for parts in requests]
    assert whole == [0, 1, 2, 3, 4, 5, 6, 4]


async def test_pruning_spares_the_last_three_turns_however_large():
    requests = await converse(4, 6000, width=5, prune=True)
    kept = [len(text) > 99 for text in contents(requests[-1], "tool-return")]
    assert kept == [False] * 5 + [True] * 15


@pytest.mark.parametrize("cache", [True, False])
async def test_anthropic_is_asked_to_cache(cache):
    answer = {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "claude-haiku-4-5",
        "content": [{"type": "text", "text": "hi"}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
    with canned({"/v1/messages": json.dumps(answer).encode()}) as (url, bodies):
        provider = AnthropicProvider(api_key="made-up", base_url=url)
        agent = Agent(
            AnthropicModel("claude-haiku-4-5", provider=provider),
            model_settings={"max_tokens": 100},
            capabilities=context_capabilities(ContextOptions(prompt_cache=cache)),
        )
        await agent.run("hello")
    assert (b"cache_control" in bodies[0]) is cache

"""Model agents against what providers really refuse, and the ways in which they really fail."""

import asyncio
import json
import re
import threading
from functools import partial

import anthropic
import openai
import pytest
from pydantic_ai.models.fallback import FallbackModel

from sandbank_supervisor import Session, SubagentType, SupervisorError
from sandbank_supervisor.agents import ContextOptions, ToolOptions
from sandbank_supervisor.agents.model.mistakes import MAX_UNFINISHED, STOP_AFTER, WARN_AFTER
from sandbank_supervisor.agents.model.transcript import Transcript
from sandbank_supervisor.specs.tools import ALL_TOOLS, CORE_TOOLS, WEB_TOOLS
from support.command import Sandbank
from support.model_formats import INPUT_TOKENS, CutOff, Refusal, Tokens
from support.models import GEMINI, MODELS, Broken, Call, Failure, input_tokens

CLAUDE = MODELS["anthropic"]
ASK = {"role": "user", "content": "Hi"}
UNTYPED = {
    "type": "object",
    "properties": {"x": {}},
    "required": ["x"],
    "additionalProperties": False,
}
NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}
UNIONS = {"type": "object", "properties": {f"p{n}": NULLABLE for n in range(17)}}


def uses(*ids, input=None):
    blocks = [{"type": "tool_use", "id": id, "name": "t", "input": input or {}} for id in ids]
    return {"role": "assistant", "content": blocks}


def calls(*ids, arguments="{}"):
    function = {"name": "t", "arguments": arguments}
    made = [{"type": "function", "id": id, "function": function} for id in ids]
    return {"role": "assistant", "tool_calls": made}


def test_the_scripted_server_refuses_what_the_providers_refuse(server):
    claude, gpt = anthropic.Anthropic(), openai.OpenAI()
    untyped = {"name": "t", "strict": True, "parameters": UNTYPED}
    orphan = {"type": "function_call_output", "call_id": "a", "output": ""}
    refused = {
        (partial(claude.messages.create, max_tokens=9), "messages"): [
            ("without `tool_result` blocks", [ASK, uses("a"), ASK], []),
            ("ids must be unique", [ASK, uses("a", "a")], []),
            ("valid dictionary", [ASK, uses("a", input='{"x')], []),
            ("non-whitespace", [{"role": "user", "content": " "}], []),
            ("union types", [ASK], [{"name": "t", "strict": True, "input_schema": UNIONS}]),
            ("prompt is too long", [{"role": "user", "content": "word " * 999}], []),
        ],
        (gpt.chat.completions.create, "messages"): [
            ("did not have response messages: a", [ASK, calls("a"), ASK], []),
            ("Duplicate value", [ASK, calls("a", "a")], []),
            ("invalid function arguments", [ASK, calls("a", arguments='{"x')], []),
            ("must have a 'type' key", [ASK], [{"type": "function", "function": untyped}]),
        ],
        (gpt.responses.create, "input"): [
            ("No tool call found", [ASK, orphan], []),
            ("must have a 'type' key", [ASK], [{"type": "function", **untyped}]),
            ("context_length_exceeded", [{"role": "user", "content": "word " * 999}], []),
        ],
    }
    server.window = 1000
    for (create, key), cases in refused.items():
        for words, messages, tools in cases:
            with pytest.raises((anthropic.BadRequestError, openai.BadRequestError)) as raised:
                create(model="m", tools=tools, **{key: messages})
            assert words in json.dumps(raised.value.body)
    assert not server.requests
    server.errors.clear()


async def test_every_tool_is_valid_and_the_core_tools_can_be_strict(run, server, any_model):
    tools = [name for name in ALL_TOOLS if name not in WEB_TOOLS]
    strict = {name: ToolOptions(strict=True) for name in CORE_TOOLS}
    for options in None, strict:
        replies = [Call("Grep", pattern="x"), "Done."]
        agent = await run(replies, any_model, tools=tools, tool_options=options)
        assert agent.completion.summary == "Done."
    if any_model != GEMINI:  # Gemini has no strict mode for each tool, and streams by its path.
        sent = [tool.get("function", tool) for tool in server.last().body["tools"]]
        assert {tool["name"] for tool in sent if tool.get("strict")} >= set(CORE_TOOLS)
        assert all(request.body["stream"] for request in server.requests)


async def test_broken_responses_are_asked_for_again_and_charged(run, any_model, activities):
    write = Call("Write", file_path="f", content="half")
    replies = [
        Broken("The cause is"),
        Broken([write], hangs_up=True),
        Broken("The cause", Failure(500, "lost a shard")),
        Failure(200, "upstream is down"),
        "Whole.",
    ]
    agent = await run(replies, any_model)
    assert (agent.completion.status, agent.completion.summary) == ("success", "Whole.")
    assert not (agent.files / "f").exists()
    reasons = [retry["reason"] for retry in await activities("retry", 4)]
    assert "stream ended" in reasons[0]
    assert "lost a shard" in reasons[2] and "upstream is down" in reasons[3]
    charged = await activities("usage", 4)
    assert [each["input_tokens"] >= INPUT_TOKENS and each["cost"] > 0 for each in charged] == [
        True
    ] * 4


async def test_attempts_that_all_fail_are_charged_and_keep_the_providers_words(run, model):
    agent = await run([Broken("So")] + [Failure(200, "upstream is down")] * 7, model)
    assert agent.completion.status == "failure" and "upstream is down" in agent.completion.summary
    assert agent.usage.cost > 0


async def test_a_model_that_may_not_stream_is_asked_whole(run, server):
    refusal = Failure(
        400, "Your organization must be verified to stream this model.", param="stream"
    )
    agent = await run([refusal, Call("ListAgents"), "Done."], MODELS["openai"])
    assert agent.completion.summary == "Done."
    assert [bool(each.body.get("stream")) for each in server.requests] == [True, False, False]


@pytest.mark.parametrize("model", MODELS.values())
async def test_no_call_of_an_unfinished_response_runs(run, server, model, project):
    (project / "f").write_text("whole")
    replies = [
        [Call("Bash", command="touch ran"), Call("Write", file_path="f", content="ha"), CutOff()],
        [Call("Write", '{"file_path": "f", "con'), CutOff()],
        [Refusal("No."), Call("Bash", command="touch ran")],
        "Done.",
    ]
    agent = await run(replies, model, files=project)
    assert agent.completion.summary == "Done."
    assert (agent.files / "f").read_text() == "whole" and not (agent.files / "ran").exists()
    told = json.dumps(server.last().body)
    assert told.count("was cut off at the limit") == 2 and "content filter" in told


async def test_a_model_that_is_always_cut_off_is_stopped(run, server, model):
    agent = await run([[Call("Write"), CutOff()] for _ in range(20)], model)
    assert agent.completion.status == "failure" and "cut off" in agent.completion.summary
    assert len(server.requests) == MAX_UNFINISHED + 1


async def test_calls_with_one_id_all_run(run, server, any_model):
    writes = [Call("Write", file_path=name, content=name) for name in "abc"]
    for call in writes:
        call.id = "call_0"
    agent = await run([[" ", *writes[:2]], writes[2], "Done."], any_model)
    assert agent.completion.summary == "Done."
    assert sorted(path.name for path in agent.files.iterdir()) == ["a", "b", "c"]


@pytest.mark.parametrize("model", MODELS.values())
async def test_arguments_that_are_no_object_do_not_spoil_later_requests(run, server, model):
    agent = await run([Call("Read", "[1]"), Call("Read", "null"), Call("Read", ""), "Done."], model)
    assert agent.completion.summary == "Done." and len(server.last().results) == 3


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-9", "openai:gpt-9"])
async def test_max_cost_holds_for_a_model_newer_than_the_price_list(server, model):
    server.script = lambda _: Call("ListAgents")
    async with Session(["bubblewrap"], max_cost=1e-6) as session:
        result = await session.task("Work.", model=model)
    assert "max_cost" in result.error and len(server.requests) == 1


async def test_a_chosen_max_cost_refuses_a_model_without_a_price(server):
    server.script, unpriced = lambda _: "Done.", "openai-chat:llama"
    way_out = "no price is known for the model 'llama'.*Set max_tokens as well"
    with pytest.raises(SupervisorError, match=way_out):
        await Session(max_cost=5, subagents={"a": SubagentType(model=unpriced)}).__aenter__()
    async with Session(["local"], max_cost=5) as session:
        with pytest.raises(SupervisorError, match=way_out):
            await session.spawn("lead", model=unpriced, prompt="Work.")
        one_of_two = FallbackModel(CLAUDE, unpriced)
        assert re.search(way_out, (await session.task("Work.", model=one_of_two)).error)
    async with Session(["local"]) as session:
        assert re.search(way_out, (await session.task("Work.", model=unpriced, max_cost=1)).error)
        assert not server.requests
        limited = await session.task("Work.", model=unpriced, max_cost=1, max_tokens=1000)
        assert (limited.result, limited.error) == ("Done.", None)


async def test_the_default_limits_stop_no_run_on_cached_tokens(run, server, session, any_model):
    server.tokens = Tokens(input=5_001_000, cached=5_000_000)
    room = ContextOptions(max_tokens=10**8)
    agent = await run(
        [Call("ListAgents"), Call("ListAgents"), "Done."], any_model, context_options=room
    )
    assert agent.completion.summary == "Done."
    assert (session.usage.input_tokens, session.usage.cached_tokens) == (15_003_000, 15_000_000)


def test_a_run_shows_cached_tokens_apart(server, tmp_path):
    server.script, server.tokens = lambda _: "Done.", Tokens(input=1000, cached=900)
    sandbank = Sandbank(tmp_path)
    (sandbank.folder / "team.toml").write_text(
        f'agents.a = {{ model = "{CLAUDE}", prompt = "Go." }}'
    )
    done = sandbank.here("run", env=server.env)
    assert "In all: 1,000 tokens in (900 cached), 10 out" in done.stdout


async def test_a_request_that_is_cancelled_under_way_ends_at_once(session, server):
    asked, released = threading.Event(), threading.Event()
    server.script = lambda _: (asked.set(), released.wait(30), "Late.")[-1]
    agent = await session.spawn("lead", model=CLAUDE, prompt="Work.")
    await asyncio.to_thread(asked.wait, 30)
    await agent.cancel()
    assert (await agent.wait(20)).status == "cancelled"
    released.set()


# The context window


@pytest.fixture
def long_files(project):
    for name in "abcdef":
        lines = (f"{name} line {n} " + "some ordinary words " * 2 for n in range(450))
        (project / name).write_text("\n".join(lines))
    return project


def reads():
    return [Call("Read", file_path=name) for name in "abcdef"]


@pytest.mark.parametrize("at_once", [True, False])
async def test_a_request_always_fits_a_known_window(run, server, model, long_files, at_once):
    server.window = 32_768
    replies = [reads()] if at_once else reads()
    options = ContextOptions(max_tokens=server.window)
    agent = await run([*replies, "Done."], model, files=long_files, context_options=options)
    assert agent.completion.summary == "Done." and not server.overflows
    last = json.dumps(server.last().body)
    assert "f line 449" in last and "Work." in last
    assert ("cut to fit" in last, "The summary." in last) == (at_once, not at_once)


async def test_a_conversation_that_the_provider_finds_too_long_goes_on(
    run, server, any_model, long_files
):
    """The window is far smaller than the one that is listed for the model."""
    server.window = 16_000
    agent = await run([reads(), *reads(), "Done."], any_model, files=long_files)
    assert agent.completion.summary == "Done."
    assert 1 <= len(server.overflows) <= 4, "the size is learned once, and not at each step"
    assert "The summary." in json.dumps(server.last().body)


async def test_gpt_5_is_compacted_before_its_limit_on_input(run, server):
    def grown(_):
        server.tokens = Tokens(input=250_000)
        return Call("ListAgents")

    options = ContextOptions(protect_recent_messages=2)
    await run([Call("ListAgents"), grown, "Done."], "openai:gpt-5.2", context_options=options)
    assert "The summary." in json.dumps(server.last().body)


async def test_a_window_too_small_for_the_prompt_is_named(run, server):
    server.window = 100
    agent = await run([])
    assert "too small even for the prompt" in agent.completion.summary
    assert "prompt is too long" in agent.completion.summary and len(server.overflows) == 1


async def test_a_loaded_skill_survives_compaction(run, server, model, long_files):
    (long_files / ".skills/tidy").mkdir(parents=True)
    skill = "---\nname: tidy\ndescription: How to tidy.\n---\nAlways sweep the porch."
    (long_files / ".skills/tidy/SKILL.md").write_text(skill)
    server.window = 24_000
    options = ContextOptions(max_tokens=server.window)
    replies = [Call("Skill", name="tidy"), *reads(), "Done."]
    agent = await run(replies, model, files=long_files, context_options=options)
    stored = Transcript(agent.log.with_name("conversation.jsonl"))
    stored.load()  # What a resumed run goes on from.
    assert "The summary." in str(stored.messages) and "the porch" in str(stored.messages)
    assert sum(not request.tools for request in server.requests) >= 2
    assert json.dumps(server.last().body).count("Always sweep the porch.") == 1
    assert input_tokens(server.last().body) < server.window


# Loops


async def test_the_same_failing_call_is_warned_of_and_then_stopped(run, server, model):
    def round():
        return [Call("ListAgents"), Call("Bash", command="cat missing")]

    agent = await run([round() for _ in range(20)], model)
    assert "same failing call of Bash" in agent.completion.summary
    assert STOP_AFTER <= len(server.requests) <= STOP_AFTER + 2
    warned = ["warning" in result for result in server.last().results[1::2]]
    assert not any(warned[: WARN_AFTER - 1]) and warned[-1]


async def test_polling_and_trying_again_after_an_edit_are_left_alone(run, server):
    times = range(STOP_AFTER + 1)
    replies = [
        *(Call("Bash", command="sleep 0; test -f done") for _ in times),
        *(Call("ContextGet", key="done") for _ in times),
        *(Call("ClaimJob", timeout=0) for _ in times),
        *([Call("Wait", timeout=0), Call("Read", file_path="done")] for _ in times),
        *(
            [Call("Write", file_path=f"f{n}", content=""), Call("Read", file_path="x")]
            for n in times
        ),
    ]
    agent = await run([*replies, "Done."])
    assert agent.completion.summary == "Done."
    assert not any("warning" in result for result in server.last().results)

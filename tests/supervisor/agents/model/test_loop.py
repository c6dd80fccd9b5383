import asyncio
import json
import subprocess
import sys

import pytest
from pydantic_ai import Agent

from sandbank_supervisor import Session, SupervisorError
from sandbank_supervisor.agents import ContextOptions, Person, Policy
from support.model_formats import INPUT_TOKENS, OUTPUT_TOKENS, CutOff
from support.models import KEY, MODELS, Call, Failure, turns
from support.waiting import eventually

CLAUDE = MODELS["anthropic"]
CALL_COST = (3 * INPUT_TOKENS + 15 * OUTPUT_TOKENS) / 1e6


async def run(session, server, replies, model=CLAUDE, **options):
    server.script = turns({"Work": replies})
    agent = await session.spawn("lead", model=model, prompt="Work.", **options)
    await agent.wait(30)
    return agent


def activities(session):
    seen = []
    session.on_activity(seen.append)
    return seen


@pytest.mark.parametrize(
    ("provider", "model"), [("local", CLAUDE), ("bubblewrap", MODELS["openai"])]
)
async def test_tools_run_in_the_sandbox_which_has_no_key(provider, server, model, project):
    (project / "AGENTS.md").write_text("Use tabs.")
    async with Session([provider]) as session:
        replies = [Call("Bash", command="env; echo made > file"), "Done."]
        agent = await run(session, server, replies, model, files=project, system_prompt="Be brief.")
    assert (agent.completion.status, agent.completion.summary) == ("success", "Done.")
    assert (agent.files / "file").read_text() == "made\n"
    [result] = server.last().results
    assert "PATH=" in result["stdout"]
    assert KEY not in result["stdout"] and "SANDBANK_AUTH_TOKEN" not in result["stdout"]
    assert "Use tabs." in server.last().system and "Be brief." in server.last().system
    assert ("It is not isolated" in server.last().system) == (provider == "local")
    assert agent.usage.tokens == 2 * (INPUT_TOKENS + OUTPUT_TOKENS)
    assert 0 < agent.usage.cost < 0.01


async def test_rate_limits_and_server_errors_are_retried(session, server, model):
    agent = await run(session, server, [Failure(429), Failure(500), Failure(503), "Done."], model)
    assert agent.completion.summary == "Done."
    assert agent.usage.input_tokens == INPUT_TOKENS


async def test_retries_end(session, server):
    agent = await run(session, server, [Failure(529, "overloaded")] * 8)
    assert agent.completion.status == "failure"
    assert "overloaded" in agent.completion.summary
    assert len(server.requests) == 8


async def test_a_failure_carries_the_partial_result_and_no_key(session, server, model):
    replies = [["Found the cause.", Call("ListAgents")], Failure(401, f"bad key {KEY}")]
    agent = await run(session, server, replies, model)
    assert agent.completion.status == "failure"
    assert "bad key [secret]" in agent.completion.summary
    assert agent.completion.summary.endswith("Found the cause.")


@pytest.mark.parametrize("model", MODELS.values())
async def test_malformed_calls_go_back_to_the_model(session, server, model):
    replies = [Call("Read", '{"file_path": '), Call("Read", path="x"), Call("Fly"), "Done."]
    agent = await run(session, server, replies, model)
    assert agent.completion.summary == "Done."
    broken, misnamed, unknown = map(str, server.last().results)
    assert "json" in broken.lower()
    assert "file_path" in misnamed
    assert "Fly" in unknown


@pytest.mark.parametrize("model", MODELS.values())
async def test_an_answer_that_is_cut_off_or_never_comes_is_a_failure(session, server, model):
    silent = [["I will look.", Call("ListAgents")], *[[], "", " \n"] * 2]
    server.script = turns({"Long": [CutOff("The cause is")], "Silent": silent})
    tasks = (
        session.task(prompt, model=model, tools=["ListAgents"]) for prompt in ("Long", "Silent")
    )
    cut, mute = await asyncio.gather(*tasks)
    assert cut.result == "The cause is" and "cut off" in cut.error
    assert mute.result.strip() == "I will look." and "the model failed" in mute.error


async def test_max_steps_ends_a_model_that_never_answers(session, server):
    agent = await run(session, server, [Call("ListAgents") for _ in range(3)], max_steps=3)
    assert agent.completion.status == "failure"
    assert "max_steps" in agent.completion.summary


@pytest.mark.parametrize(
    "limit", [{"max_tokens": INPUT_TOKENS + OUTPUT_TOKENS + 1}, {"max_cost": 1.5 * CALL_COST}]
)
async def test_the_budget_is_checked_before_each_request(server, limit):
    async with Session(["bubblewrap"], **limit) as session:
        agent = await run(session, server, [["So far.", Call("ListAgents")] for _ in "12"])
    assert agent.completion.status == "failure"
    assert min(limit) in agent.completion.summary and "So far." in agent.completion.summary
    assert len(server.requests) == 2


async def test_a_model_may_send_200_messages(session, server):
    def send():
        return Call("SendMessage", to="orchestrator", message="Hi")

    sends = "[a.send('orchestrator', 'n') for _ in range(199)]"
    setup = f'python3 -c "import sandbank_agent; a = sandbank_agent.Client(); {sends}"'
    await run(session, server, [send(), send(), "Done."], setup=setup)
    last, refused = server.last().results
    assert "error" not in last and "used up its budget" in refused["error"]


async def test_web_tools_pass_the_policy_and_are_paid_for(session, server, parallel, monkeypatch):
    monkeypatch.setenv("PARALLEL_API_KEY", "made-up")
    monkeypatch.setenv("PARALLEL_BASE_URL", f"http://127.0.0.1:{parallel.server_port}")
    parallel.answer = 200, {"results": [{"url": "https://a.example/", "excerpts": ["By Ada."]}]}
    search = Call("WebSearch", query="q", allowed_domains=["a.example"])
    fetches = [Call("WebFetch", url=f"https://{host}.example/", prompt="Who?") for host in "ab"]
    server.script = turns({"Work": [[search, *fetches], "Done."], "By Ada.": ["Ada."]})
    policy = Policy(grants=[{"kind": "http.egress", "id": "a.example"}])
    options = {"tools": ["WebSearch", "WebFetch"], "policy": policy, "network": True}
    agent = await session.spawn("lead", model=CLAUDE, prompt="Work.", **options)
    await agent.wait(30)
    found, fetched, refused = server.last("Work").results
    assert (found["results"][0]["snippet"], fetched["response"]) == ("By Ada.", "Ada.")
    assert "policy refused" in refused["error"] and len(parallel.requests) == 2
    assert agent.usage.input_tokens == 3 * INPUT_TOKENS


@pytest.mark.parametrize("has_list", [False, True])
async def test_web_tools_reach_only_what_the_network_allows(
    session, server, parallel, monkeypatch, has_list
):
    address = f"127.0.0.1:{parallel.server_port}"
    monkeypatch.setenv("PARALLEL_API_KEY", "made-up")
    monkeypatch.setenv("PARALLEL_BASE_URL", f"http://{address}")
    parallel.answer = 200, {"results": [{"url": "https://a.example/", "excerpts": ["By Ada."]}]}
    urls = ["https://A.example./", "https://b.example/", "https://a.example:8443/"]
    calls = [Call("WebSearch", query="q"), *(Call("WebFetch", url=u, prompt="Who?") for u in urls)]
    server.script = turns({"Work": [calls, "Done."], "By Ada.": ["Ada."]})
    options = {"network": ["a.example", address]} if has_list else {}
    tools, seen = ["WebSearch", "WebFetch"], activities(session)
    agent = await session.spawn("lead", model=CLAUDE, prompt="Work.", tools=tools, **options)
    await agent.wait(30)
    allowed = 2 if has_list else 0
    refused = [address, "a.example", "b.example", "a.example:8443"][allowed:]
    assert len(parallel.requests) == allowed
    for result, entry in zip(server.last("Work").results[allowed:], refused, strict=True):
        assert f'add "{entry}" to `network`' in result["error"]
    await eventually(lambda: [each.type for each in seen].count("network-refusal") == len(refused))


async def test_policy_covers_relay_tools_and_task_and_asks_the_person(server):
    policy = Policy(
        grants=[{"kind": "relay.context", "id": "mine"}, {"kind": "sandbox.shell"}],
        require_approval=[{"tool": "Bash"}],
    )
    calls = [
        Call("ContextSet", key="mine", value=1),
        Call("ContextSet", key="yours", value=1),
        Call("Task", description="d", prompt="p", subagent_type="x", tools=["Read"]),
        Call("Bash", command="touch yes"),
        Call("Bash", command="touch no"),
    ]
    person = Person(approve=lambda approval: "yes" in approval.args["command"])
    async with Session(["bubblewrap"], person=person) as session:
        agent = await run(session, server, [calls, "Done."], policy=policy)
        assert await session.context.keys() == ["mine"]
    refused = ["policy refused" in result.get("error", "") for result in server.last().results]
    assert refused == [False, True, True, False, True]
    assert [path.name for path in agent.files.iterdir()] == ["yes"]


async def test_half_an_emoji_ends_no_agent(session, server):
    await session.context.set("k", {"a\ud83d": ["b\ud83d"]})
    calls = [Call("ContextGet", key="k"), Call("Write", file_path="f", content="c\ud83d")]
    server.script = turns({"Work": [["So\ud83d", *calls], "Done."]})
    agent = await session.spawn("lead", model=CLAUDE, prompt="Work \ud83d")
    assert (await agent.wait(30)).summary == "Done."
    assert server.last().results[0]["value"] == {r"a\ud83d": [r"b\ud83d"]}


async def test_a_question_or_a_plan_for_nobody_is_refused(session, server):
    options = [{"label": label, "description": label} for label in "ab"]
    question = {"id": "q", "header": "h", "question": "Which?", "options": options}
    plan = [Call("EnterPlanMode", reason="r"), Call("ExitPlanMode", plan="p")]
    calls = [Call("AskUser", questions=[question]), *plan]
    names = [call.tool for call in calls]
    await run(session, server, [calls, "Done."], tools=names)
    assert server.last().tools == [*names, "Fail"]
    asked, _, submitted = server.last().results
    assert "Nobody is there" in asked["error"] and "nobody is there" in submitted["error"]


async def test_events_are_bounded_and_hold_no_secret(server):
    call = Call("Write", file_path="f", content="hunter2-hunter2" + "x" * 100_000)
    todos = [{"content": "Test", "status": "pending", "activeForm": "Testing"}]
    async with Session(["bubblewrap"]) as session:
        seen = activities(session)
        replies = [call, Call("TodoWrite", todos=todos), f"It is {KEY}."]
        options = {"env": {"DB_PASSWORD": "hunter2-hunter2"}, "tools": ["Write", "TodoWrite"]}
        agent = await run(session, server, replies, **options)
    assert seen.pop(0).data == {"text": "Work."}
    assert [event.type for event in seen[:4]] == [
        "usage",
        "tool-call",
        "tool-decision",
        "tool-result",
    ]
    last = {event.type: event.data for event in seen}
    assert last["todos"] == {"todos": todos}
    assert last["text"] == {"text": "It is [secret]."}
    assert seen[1].data["args"]["content"].startswith("[secret]xxx")
    assert seen[2].data == {"call": call.id, "name": "Write", "outcome": "allowed"}
    everything = json.dumps([event.data for event in seen]) + agent.log.read_text()
    assert len(everything) < 10_000 and "hunter2" not in everything and KEY not in everything


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"model": "openai:gpt-4.1"}, "Set the `OPENAI_API_KEY` environment variable$"),
        ({"model": "claude"}, "PROVIDER:MODEL"),
        ({"model": CLAUDE, "context_options": ContextOptions(summarizer_model="x")}, "'x' cannot"),
        ({"model": CLAUDE, "tools": ["WebSearch"]}, "set PARALLEL_API_KEY"),
    ],
)
async def test_what_is_missing_is_named_before_anything_starts(
    session, monkeypatch, options, advice
):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "PARALLEL_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SupervisorError, match=advice):
        await session.spawn("lead", prompt="Work.", **options)
    assert session.agents == []


def test_without_the_extra_the_error_says_what_to_install(project):
    (project / "team.toml").write_text(f'agents.lead = {{ model = "{CLAUDE}", prompt = "Work." }}')
    program = (
        "import sys; sys.modules['pydantic_ai'] = None;"
        "from sandbank_supervisor.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "run", "team.toml"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert done.returncode != 0
    assert "[agents]" in done.stderr and "Traceback" not in done.stderr


def test_without_the_extra_an_import_says_what_to_install():
    program = (
        "import sys; sys.modules['pydantic_ai'] = None;"
        "from sandbank_supervisor.agents import Policy, Tools"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Tools needs the extra" in done.stderr and "[agents]" in done.stderr


@pytest.mark.parametrize("model", MODELS.values())
async def test_the_scripted_server_streams(server, model):
    server.script = turns({"Work": [["Adding.", Call("add", a=1, b=2)], "It is three."]})

    def add(a: int, b: int):
        return a + b

    async def listen(_, events):
        async for _event in events:
            pass

    result = await Agent(model, tools=[add]).run("Work.", event_stream_handler=listen)
    assert result.output == "It is three."
    assert server.last().body["stream"] and server.last().results == [3]

"""What users bring: their model and its settings, Python tools, and MCP servers."""

import asyncio
import json
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from pydantic_ai import FunctionToolset, Tool
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from sandbank_supervisor import AgentSpec, Session, SubagentType, SupervisorError
from sandbank_supervisor.agents import Person, Policy
from sandbank_supervisor.errors import TaskRefused
from sandbank_supervisor.specs.subagents import child_spec
from sandbank_supervisor.specs.task import TaskRequest
from sandbank_supervisor.specs.team import TeamFileError, load_team
from support.models import KEY, MODELS, Call, turns
from support.relay import until
from support.waiting import eventually

CLAUDE = MODELS["anthropic"]
DOCS = {"docs": {"command": "python3", "args": ["mcp_server.py"], "env": {"COLOUR": "teal"}}}
TOKEN = "made-up-token-8f3a91c2"


@pytest.fixture
def project(project):
    shutil.copy(Path(__file__).with_name("mcp_server.py"), project)
    return project


def price(item: str):
    """Look up what an item costs."""
    if item == "everything":
        return ["a long line of the catalogue"] * 10_000
    return {"otter": 7}[item]


def shop():
    async def order(item: str, note):
        return {"ordered": item}

    def refund(item: str):
        return "refunded"

    return FunctionToolset([order, refund])


# The model and its settings


async def test_settings_reach_the_model_and_its_children_but_no_other_model(server, model):
    other = MODELS["openai-chat"]
    tasks = [Call("Task", prompt="Same."), Call("Task", prompt="Other.", subagent_type="other")]
    server.script = turns({"Work": [tasks, "Done."], "Same": ["Ok."], "Other": ["Ok."]})
    settings = {"temperature": 0.2, "max_tokens": 321, "extra_headers": {"x-team": "otters"}}
    async with Session(["bubblewrap"], subagents={"other": SubagentType(model=other)}) as session:
        agent = await session.spawn("lead", model=model, prompt="Work.", model_settings=settings)
        assert (await agent.wait(60)).summary == "Done."
    for request in server.last("Work"), server.last("Same"):
        limit = request.body.get("max_tokens") or request.body["max_output_tokens"]
        assert (request.body["temperature"], limit, request.headers["x-team"]) == (
            0.2,
            321,
            "otters",
        )
    assert "temperature" not in server.last("Other").body
    assert "x-team" not in server.last("Other").headers


async def test_thinking_is_passed_on(run, server):
    await run(["Done."], model_settings={"thinking": "high"})
    assert server.last().body["thinking"]["type"] != "disabled"
    await run(
        ["Done."], "openai:gpt-5.2", model_settings={"thinking": "high", "openai_store": False}
    )
    assert (server.last().body["reasoning"]["effort"], server.last().body["store"]) == (
        "high",
        False,
    )


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({"temprature": 1}, "Did you mean 'temperature'"), ({"max_tokens": "9"}, "valid integer")],
)
async def test_a_wrong_setting_is_named_before_anything_starts(session, settings, advice):
    with pytest.raises(SupervisorError, match=advice):
        await session.spawn("lead", model=CLAUDE, prompt="Work.", model_settings=settings)


async def test_a_configured_model_does_the_work_also_of_children(run, server, monkeypatch):
    for name in server.env:
        monkeypatch.delenv(name)
    claude = AnthropicProvider(api_key=KEY, base_url=server.url)
    gpt = OpenAIProvider(api_key=KEY, base_url=f"{server.url}/v1")
    for model in (
        AnthropicModel("claude-sonnet-4-6", provider=claude, settings={"temperature": 0.5}),
        OpenAIResponsesModel("gpt-4.1", provider=gpt, settings={"temperature": 0.5}),
    ):
        agent = await run([Call("Task", prompt="Help."), "Helped.", "Done."], model)
        assert agent.completion.summary == "Done." and agent.usage.cost > 0
    assert [request.body["temperature"] for request in server.requests] == [0.5] * 6


async def test_a_model_that_cannot_stream_works(session):
    model = FunctionModel(lambda messages, info: ModelResponse([TextPart("Done.")]))
    assert (await session.task("Work.", model=model)).result == "Done."


# Python tools


async def test_functions_and_toolsets_run_beside_the_names(run, server, model, activities):
    calls = [
        Call("price", item="otter"),
        Call("price", item="mink"),
        Call("price", item="everything"),
        Call("order", item="otter", note=1),
    ]
    agent = await run([calls, "Done."], model, tools=["Read", price, shop()])
    assert agent.completion.summary == "Done."
    assert server.last().tools == ["Read", "price", "order", "refund", "Fail"]
    known, unknown, long, ordered = server.last().results
    assert (known, unknown, ordered) == (7, {"error": "KeyError: 'mink'"}, {"ordered": "otter"})
    assert len(json.dumps(long)) <= 30_000 and ".sandbank/output/price" in long["_hint"]
    outcomes = {each["call"]: each["outcome"] for each in await activities("tool-result", 4)}
    assert [outcomes[call.id] for call in calls] == ["ok", "failed", "ok", "ok"]


async def test_policy_and_approvals_cover_own_tools(server, project):
    def pay(amount: int):
        paid.append(amount)

    paid, asked = [], []
    policy = Policy(
        allowed_tools=["price", "pay", "order", "mcp__docs__where"],
        grants=[{"kind": "python.tool", "id": name} for name in ("price", "pay")]
        + [{"kind": "mcp.server", "id": "docs"}],
        require_approval=[{"kind": "mcp.server"}],
    )
    calls = [
        Call("price", item="otter"),
        Call("order", item="otter", note=1),
        Call("pay", amount=1),
        Call("pay", amount=1000),
        Call("mcp__docs__where", q=1),
    ]

    def approve(approval):
        asked.append(approval.tool)
        return approval.args.get("amount") == 1

    server.script = turns({"Work": [calls, "Done."]})
    tools = [price, shop(), Tool(pay, requires_approval=True)]
    async with Session(["bubblewrap"], person=Person(approve=approve)) as session:
        options = {"tools": tools, "mcp_servers": DOCS, "policy": policy, "files": project}
        await (await session.spawn("lead", model=CLAUDE, prompt="Work.", **options)).wait(60)
    assert server.last().tools == ["price", "order", "pay", "mcp__docs__where", "Fail"]
    refused = ["policy refused" in str(result) for result in server.last().results]
    assert refused == [False, True, False, True, True]
    assert (paid, sorted(asked)) == ([1], ["mcp__docs__where", "pay", "pay"])


async def test_a_child_gets_only_the_tools_that_it_is_given(session, server, model, project):
    picks = {
        "Every": None,
        "Few": ["price", "order", "mcp__docs__where"],
        "None": ["Task"],
        "Typo": ["mcp__docs__wher"],
        "Import": ["os:system"],
    }
    tasks = [Call("Task", prompt=prompt, tools=tools) for prompt, tools in picks.items()]
    wider = Call("Task", prompt="Wider", tools=["refund"])
    replies = {"Every": ["Ok."], "Few": ["Ok."], "None": [wider, "Ok."]}
    server.script = turns({"Work": [tasks, "Done."], **replies})
    options = {"tools": ["Task", price, shop()], "mcp_servers": DOCS, "files": project}
    await (await session.spawn("lead", model=model, prompt="Work.", **options)).wait(90)
    assert server.last("Every").tools == server.last("Work").tools
    assert server.last("Few").tools == [*picks["Few"], "Fail"]
    assert server.last("None").tools == ["Task", "Fail"]
    assert "cannot be passed on" in server.last("None").results[0]["error"]
    typo, imported = server.last("Work").results[3:]
    assert "mcp__docs__wher, but no server" in typo["error"]
    assert "cannot be passed on" in imported["error"]


def test_a_type_has_no_own_tool_that_its_parent_lacks():
    def parent(**options):
        return AgentSpec("lead", model=CLAUDE, prompt="Work.", **options)

    request = TaskRequest("Help.")
    assert child_spec(request, SubagentType(tools=[price, shop()]), parent()).tools == []
    with pytest.raises(TaskRefused, match="docs in `mcp_servers`"):
        child_spec(request, SubagentType(mcp_servers=DOCS), parent())
    narrow = parent(mcp_servers=DOCS, tools=["mcp__docs__where"])
    for kind in SubagentType(tools=["mcp__docs"]), SubagentType(mcp_servers=DOCS):
        assert child_spec(request, kind, narrow).tools == ["mcp__docs__where"]
    assert not child_spec(request, SubagentType(mcp_servers={}), narrow).mcp_servers
    assert not child_spec(request, SubagentType(runner="claude-code"), narrow).mcp_servers


async def test_own_tools_can_be_called_from_code_but_not_in_plan_mode(run, server, project):
    code = "[await price(item='otter'), await mcp__docs__where(q=1)]"
    script = [Call("run_code", code=code), Call("EnterPlanMode", reason="r")]
    options = {"tools": [price, "EnterPlanMode"], "mcp_servers": DOCS, "files": project}
    await run([*script, Call("run_code", code=code), "Done."], code_mode=True, **options)
    allowed, _, blocked = map(str, server.last().results)
    assert "7" in allowed and "teal" in allowed and blocked.count("blocked in plan mode") == 2


async def test_empty_results_are_valid_for_every_provider(run, any_model):
    def nothing(kind: int):
        return [None, "", " ", [], [""], {}][kind]

    calls = [Call("nothing", kind=kind) for kind in range(6)]
    agent = await run([calls, "Done."], any_model, tools=[nothing])
    assert agent.completion.summary == "Done."


async def test_a_tool_that_hangs_does_not_hold_up_the_agents_end(session, server, project):
    begun, released = threading.Event(), threading.Event()

    def hang():
        begun.set()
        released.wait(60)

    server.script = turns({"Work": [[Call("mcp__docs__hang"), Call("hang")]]})
    options = {"tools": [hang], "mcp_servers": DOCS, "files": project}
    agent = await session.spawn("lead", model=CLAUDE, prompt="Work.", **options)
    try:
        await eventually(lambda: begun.is_set() and (agent.files / "hanging").exists())
        async with asyncio.timeout(20):
            await agent.cancel()
            assert (await agent.wait()).status == "cancelled"
    finally:
        released.set()


async def test_the_orchestrator_gives_a_task_its_functions(session, server):
    server.script = turns({"Work": [Call("price", item="otter"), "Done."]})
    await session.task("Work.", model=CLAUDE, tools=[price])
    assert server.last().results == [7]


async def test_a_team_file_imports_functions_from_its_folder(run, server, project, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (project / "otter_tools.py").write_text("def count() -> int:\n    return 3\n")
    team = f'[agents.a]\nmodel = "{CLAUDE}"\nprompt = "Work."\n'
    (project / "team.toml").write_text(team + 'tools = ["Read", "otter_tools:count"]')
    [spec] = load_team(project / "team.toml").specs()
    await run([Call("count"), "Done."], tools=spec.tools)
    assert server.last().results == [3]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ('tools = ["no_such_module:f"]', "cannot be imported: ModuleNotFoundError"),
        ('tools = ["string:digits"]', "a function or a toolset, found a str"),
        ('tools = ["mcp__docs__where"]', "`mcp_servers` has no 'docs'"),
        ("mcp_servers.docs = {}", "either a `command` or a `url`"),
        ('mcp_servers.docs = { url = "server.py" }', "must begin with http"),
        ('mcp_servers.docs = { comand = "x" }', "Did you mean 'command'"),
        ('mcp_servers.a__b = { command = "x" }', "a server's name"),
        ('mcp_servers.a = { url = "${SANDBANK_TEST_UNSET}" }', "SANDBANK_TEST_UNSET is not set"),
    ],
)
def test_a_mistake_in_the_team_file_is_named_with_its_line(project, monkeypatch, line, advice):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (project / "team.toml").write_text(f'[agents.a]\nmodel = "{CLAUDE}"\nprompt = "Work."\n{line}')
    with pytest.raises(TeamFileError, match=advice):
        load_team(project / "team.toml")


# MCP servers


async def test_a_stdio_server_runs_in_the_sandbox(session, run, server, model, project):
    loop = asyncio.get_running_loop()

    def answer_with_mail_waiting(_):
        asyncio.run_coroutine_threadsafe(session.send("lead-0", "more"), loop).result()
        return "Nearly."

    def listing(request):
        return Call(next(name for name in request.tools if "files_list" in name), ids=[1])

    def finish(_):
        return until(lambda: "out of otters" in session.agents[0].log.read_text()) and "Done."

    calls = [Call("mcp__docs__where", q=1), Call("mcp__docs__refuse")]
    crash, after = Call("mcp__docs__crash"), Call("mcp__docs__where", q=2)
    replies = [calls, answer_with_mail_waiting, listing, Call("mcp__docs__picture"), crash, after]
    agent = await run([*replies, finish], model, mcp_servers=DOCS, files=project)
    assert agent.completion.summary == "Done."
    where, refused, listed, _, crashed, later = server.last().results
    assert where == listed == {"folder": "/sandbox", "colour": "teal"}
    assert "not today" in refused["error"] and crashed["error"] and later["error"]
    assert "iVBORw0KGgo" in json.dumps(server.last().body) and "Bash" in server.last().tools
    assert "Ask where first." in server.last().system
    assert (agent.files / "starts").read_text() == "x"


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"command": "python3", "args": ["missing.py"]}, "missing.py"),
        ({"command": "no-such-program"}, "no-such-program"),
        ({"command": "sleep", "args": ["60"], "timeout": 0.2}, "0.2 s"),
    ],
)
async def test_a_server_that_does_not_start_is_named(run, server, broken, cause):
    agent = await run([], mcp_servers={"docs": broken})
    assert agent.completion.status == "failure" and not server.requests
    assert "MCP server 'docs'" in agent.completion.summary and cause in agent.completion.summary


@pytest.fixture
async def http_server():
    """The MCP SDK's own server, behind a check of the token."""
    tools = MCPServer("shop")
    tools.add_tool(price)
    app = tools.streamable_http_app()

    async def guarded(scope, receive, send):
        if (
            scope["type"] == "http"
            and (b"authorization", f"Bearer {TOKEN}".encode()) not in scope["headers"]
        ):
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        http = uvicorn.Server(uvicorn.Config(guarded, log_config=None, timeout_keep_alive=120))
        serving = asyncio.create_task(http.serve([listener]))
        await eventually(lambda: http.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        http.should_exit = True
        await serving


async def test_an_http_server_is_called_by_the_supervisor(run, server, model, http_server):
    shop = {"url": http_server, "headers": {"Authorization": f"Bearer {TOKEN}"}}
    calls = [Call("mcp__shop__price", item="otter"), Call("Bash", command="env")]
    agent = await run([calls, f"It is {TOKEN}."], model, mcp_servers={"shop": shop})
    assert server.last().results[0] == 7 and TOKEN not in json.dumps(server.last().body)
    assert agent.completion.summary == "It is [secret]."

    agent = await run([], model, mcp_servers={"shop": {"url": http_server}})
    assert "MCP server 'shop' cannot be used" in agent.completion.summary

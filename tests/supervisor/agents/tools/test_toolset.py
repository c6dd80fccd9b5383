import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from sandbank_supervisor.agents.guard import PolicyToolset
from sandbank_supervisor.agents.tools import CORE_TOOLS, ToolOptions, Tools, Web
from sandbank_supervisor.policy import Need, Policy
from sandbank_supervisor.specs.tools import SANDBOX_TOOLS

PLANNING = [*CORE_TOOLS, "EnterPlanMode", "ExitPlanMode"]
OPTIONS = [{"label": label, "description": ""} for label in ("red", "blue")]
QUESTION = {"id": "colour", "header": "Colour", "question": "Which?", "options": OPTIONS}


async def one_turn(toolset, *calls):
    """The results that a model gets for these calls, and the tools that it then sees."""
    seen = {}

    def model(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(*call) for call in calls])
        seen["results"] = [part.content for part in messages[-1].parts]
        seen["tools"] = {tool.name: tool for tool in info.function_tools}
        return ModelResponse([TextPart("done")])

    await Agent(FunctionModel(model), toolsets=[toolset]).run("Go.")
    return seen["results"], seen["tools"]


async def test_a_plain_agent_gets_its_calls_run_in_order(make):
    options = {"Read": ToolOptions(strict=True, provider_options={"include_return_schema": False})}
    (_, _, read, bad), offered = await one_turn(
        make(options=options),
        ("Write", {"file_path": "f", "content": "a"}),
        ("Bash", '{"command": "echo b >>f"}'),
        ("Read", {"file_path": "f"}),
        ("Grep", {"pattern": 1}),
    )
    assert read["content"] == "1\tab"
    assert "pattern: Input should be a valid string" in bad["error"]
    assert tuple(offered) == CORE_TOOLS
    assert (offered["Read"].strict, offered["Read"].include_return_schema) == (True, False)
    grep = offered["Grep"].parameters_json_schema["properties"]
    assert {"-i", "-A", "-B", "-C"} < set(grep)
    assert all({"type": "null"} in grep[name]["anyOf"] for name in set(grep) - {"pattern"})


async def test_the_policy_sees_where_a_path_really_leads(tools, sandbox, put, workdir):
    put("private/key")
    put("src/ok")
    (workdir / "src/link").symlink_to("../private")
    assert await tools.needs("Write", {"file_path": "src/link/key", "content": ""}) == [
        Need(kind="workspace.path", action="write", scope=f"{sandbox.workdir}/private/key")
    ]
    guard = PolicyToolset(tools, Policy(readable_paths=["src"]), working_directory=sandbox.workdir)
    reads = [("Read", {"file_path": path}) for path in ("src/ok", "src/link/key")]
    results, _ = await one_turn(guard, *reads)
    assert ["error" in result for result in results] == [False, True]


async def test_nothing_starts_before_the_first_call(sandbox, monkeypatch):
    monkeypatch.setattr(sandbox, "start", lambda *args, **options: pytest.fail("it started"))
    tools = Tools(sandbox, SANDBOX_TOOLS, web=Web("made-up", model="test"))
    assert tuple(tools.hints) == SANDBOX_TOOLS
    assert all(hint and "\n" not in hint for hint in tools.hints.values())
    await tools.close()


async def test_wrong_names_are_refused_at_once(make):
    with pytest.raises(ValueError, match="no tool 'bash'; the tools are Bash"):
        make(["bash"])
    with pytest.raises(ValueError, match="needs web="):
        make(["WebSearch"])
    with pytest.raises(ValueError, match="has unknown tools: write"):
        make(options={"write": ToolOptions(needs_approval=True)})


async def test_plan_mode_blocks_changes_until_a_plan_is_accepted(make, put):
    file = put("f", "a")
    tools = make(PLANNING, on_plan_submit=lambda plan: plan == "good")
    write = "Write", {"file_path": "f", "content": "b"}
    (_, again, *blocked, read), offered = await one_turn(
        tools,
        *[("EnterPlanMode", {"reason": "large"})] * 2,
        write,
        ("Edit", {"file_path": "f", "old_string": "a", "new_string": "b"}),
        ("Bash", {"command": "echo b >f"}),
        ("Read", {"file_path": "f"}),
    )
    assert "already on" in again["error"]
    assert ["plan mode" in result["error"] for result in blocked] == [True] * 3
    assert (read["content"], list(offered)) == ("1\ta", PLANNING)
    assert "refused" in (await tools.call("ExitPlanMode", {"plan": "bad"}))["error"]
    assert "plan mode" in (await tools.call(*write))["error"]
    await tools.call("ExitPlanMode", {"plan": "good"})
    await tools.call(*write)
    assert file.read_text() == "b"


async def test_plan_mode_ends_with_nobody_to_refuse(make):
    tools = make(PLANNING)
    await tools.call("EnterPlanMode", {"reason": ""})
    assert await tools.call("ExitPlanMode", {"plan": ""}) == {"plan_mode": False}


async def test_todos_are_replaced_and_counted(make):
    updates = []
    todos = [{"content": "a", "status": s, "activeForm": "b"} for s in ("pending", "completed")]
    result = await make(["TodoWrite"], on_update=updates.append).call("TodoWrite", {"todos": todos})
    assert result == {"pending": 1, "in_progress": 0, "completed": 1}
    assert updates == [todos]


async def test_ask_user_gets_answers_or_is_refused(make):
    async def person(questions):
        return {question.id: question.options[1].label for question in questions}

    tools, args = make(["AskUser"], on_ask=person), {"questions": [QUESTION]}
    assert await tools.call("AskUser", args) == {"answers": {"colour": "blue"}}
    assert "id of its own" in (await tools.call("AskUser", {"questions": [QUESTION] * 2}))["error"]
    assert "Nobody" in (await make(["AskUser"]).call("AskUser", args))["error"]

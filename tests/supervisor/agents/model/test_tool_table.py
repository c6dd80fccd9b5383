"""The one table of relay tools, as providers and models meet it."""

import jsonschema
import pytest

from sandbank_agent.tools import RelayTools, ToolError, task_definition
from support.models import MODELS, Call, turns

TOOLS = {
    tool.name: tool
    for tool in (*RelayTools(None, 5, 10).table(), task_definition({}, background=True))
}


def leaves(schema):
    """Every schema inside `schema` that is not merely a choice between others."""
    for choice in schema.get("anyOf", ()):
        yield from leaves(choice)
    if "anyOf" not in schema:
        yield schema
    if "items" in schema:
        yield from leaves(schema["items"])


@pytest.mark.parametrize("name", TOOLS)
def test_every_parameter_has_a_description_and_a_type_that_all_providers_take(name):
    schema = TOOLS[name].schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    assert TOOLS[name].description.endswith(".")
    for parameter in schema["properties"].values():
        assert parameter["description"].endswith(".")
        for leaf in leaves(parameter):
            assert isinstance(leaf["type"], str)
            assert ("items" in leaf) == (leaf["type"] == "array")


@pytest.mark.parametrize("message", ["text", 8080, None, True, {"a": [{}]}, [[1, 2], {"a": 1}]])
def test_a_message_may_be_any_json(message):
    arguments = {"question_id": "7", "message": message}
    jsonschema.validate(arguments, TOOLS["Reply"].schema())
    assert TOOLS["Reply"].parse(arguments) == arguments


def test_arguments_are_taken_as_models_write_them():
    assert TOOLS["AddJob"].parse({"title": "t", "after": "[1, 2]"})["after"] == ["1", "2"]
    assert TOOLS["Lock"].parse({"path": "p", "timeout": "2.5"})["timeout"] == 2.5
    assert TOOLS["Lock"].parse({"path": "p", "timeout": None})["timeout"] == 5
    assert TOOLS["ContextSet"].parse({"key": "k", "value": "1", "if_version": 3.0}) == {
        "key": "k",
        "value": "1",
        "if_version": 3,
    }


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("Lock", {}, "path: is required"),
        ("Lock", {"path": None}, "path: must be text"),
        ("Wait", {"timeout": -1}, "timeout: must be a number of seconds"),
        ("Wait", {"timeout": float("nan")}, "timeout: must be a number of seconds"),
        ("Wait", {"timeout": "soon"}, "timeout: must be a number of seconds"),
        ("ContextSet", {"key": "k", "value": 1, "ifVersion": 1}, "ifVersion: no such parameter"),
        ("ContextSet", {"key": "k", "value": 1, "if_version": 1.5}, "must be a whole number"),
        ("SendMessage", {"to": "a", "message": "", "steer": []}, "must be true or false"),
        ("FinishJob", {"status": "done"}, "must be success or failure or retry"),
        ("Task", {"prompt": "p", "tools": "Read"}, "tools: must be a list of names"),
    ],
)
def test_a_mistake_is_named(name, arguments, problem):
    with pytest.raises(ToolError, match=f"Bad input for {name} .*{problem}.*It takes: "):
        TOOLS[name].parse(arguments)


async def test_a_model_has_the_tools_as_they_are_over_mcp(session, server, model):
    calls = [Call("AddJob", title="Build"), Call("ClaimJob"), Call("ClaimJob"), Call("ListAgents")]
    server.script = turns(
        {"Lead": [*calls, Call("Task", prompt="Help."), "Done."], "Help": ["Ok."]}
    )
    await (await session.spawn("lead", model=model, prompt="Lead.")).wait(30)
    _, claimed, again, team, task = server.last("Lead").results
    assert claimed == again and claimed["job"]["title"] == "Build"
    assert team["you"] == "lead"
    assert (task["subagent"], task["result"]) == ("task-1", "Ok.")
    assert "Complete" not in server.last("Lead").tools


async def test_a_tool_that_takes_any_json_is_not_sent_to_openai_as_strict(session, server):
    server.script = turns({"Lead": ["Done."]})
    await (await session.spawn("lead", model=MODELS["openai"], prompt="Lead.")).wait(30)
    sent = [tool.get("function", tool) for tool in server.last().body["tools"]]
    strict = {tool["name"] for tool in sent if tool.get("strict")}
    assert "ContextGet" in strict and not strict & {"Reply", "SendMessage", "ContextSet"}

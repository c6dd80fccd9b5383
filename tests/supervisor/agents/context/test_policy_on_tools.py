from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from sandbank_supervisor.agents.guard import PolicyToolset
from sandbank_supervisor.agents.tools import Tools
from sandbank_supervisor.policy import Policy


async def test_paths_are_judged_by_where_they_lead(sandbox, workdir):
    (workdir / "src").mkdir()
    (workdir / "keep").write_text("kept")
    (workdir / "src/link").symlink_to("../keep")
    paths = ["src/new", "src/link", "src/../keep", "src-old/new"]
    calls = [ToolCallPart("Write", {"file_path": path, "content": "x"}) for path in paths]
    calls.append(ToolCallPart("Bash", {"command": "echo x > keep"}))
    calls.append(ToolCallPart("Write", {"path": "src/a"}))

    async def model(messages, info):
        return ModelResponse(calls if len(messages) == 1 else [TextPart("done")])

    tools = Tools(sandbox)
    policy = Policy(writable_paths=["src"], grants=[{"kind": "workspace.path"}])
    guarded = PolicyToolset(tools, policy, working_directory=sandbox.workdir)
    result = await Agent(FunctionModel(model), toolsets=[guarded]).run("go")
    await tools.close()
    *answers, malformed = (str(part.content) for part in result.all_messages()[2].parts)
    assert "file_path" in malformed
    refused = ["policy refused" in answer for answer in answers]
    assert refused == [False, True, True, True, True]
    assert [(workdir / path).read_text() for path in ("src/new", "keep")] == ["x", "kept"]

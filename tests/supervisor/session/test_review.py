"""`check`, `result_schema` and `output_type`: an agent succeeds only with work that passes them."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from sandbank_supervisor import AgentSpec, Session, SubagentType
from sandbank_supervisor.runs import list_runs
from support.agents import python
from support.models import MODELS, Call, ModelServer, turns
from support.waiting import eventually

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CHECK = "cat f; grep -q good f"


class Count(BaseModel):
    n: int


async def test_a_command_succeeds_only_if_its_check_passes(session, long_grace):
    complete = "sandbank-agent complete success claimed --result 7"
    cases = {
        "passes": ("echo good > f; echo done", "success", "done", None),
        "fails": ("echo bad > f", "failure", f"the check {CHECK!r} failed with exit status 1\nbad"),
        "crashes": ("echo good > f; exit 3", "failure", "ended with exit status 3"),
        "claims": (f"{complete}; echo good > f; exit 3", "success", "claimed", 7),
        "boasts": (f"echo bad > f; {complete}", "failure", f"the check {CHECK!r} failed"),
        "gives-up": ("echo good > f; sandbank-agent complete failure no", "failure", "no"),
    }
    await session.spawn_all(AgentSpec(name, case[0], check=CHECK) for name, case in cases.items())
    for completion in await session.wait_all():
        _, status, summary, *result = cases[completion.name]
        assert completion.status == status, completion
        assert completion.summary.startswith(summary)
        assert completion.result == (result[0] if result else None)


async def test_others_see_no_success_before_the_check_has_passed(session, monkeypatch):
    monkeypatch.setattr("sandbank_supervisor.session.lifecycle.GRACE", 0.1)
    check = "touch checking; until [ -e go ]; do sleep 0.05; done; false"
    worker, observer = await session.spawn_all(
        [
            AgentSpec("worker", "sandbank-agent complete success; sleep 300", check=check),
            AgentSpec("observer", python("print(agent.wait_for('worker').status)")),
        ]
    )
    await eventually((worker.files / "checking").exists)
    assert worker.completion is None
    (worker.files / "go").touch()
    assert (await observer.wait()).summary == "failure"
    assert (await worker.wait()).reason == "rejected"


async def test_a_child_whose_check_fails_is_not_merged_and_keeps_its_edits(tmp_path):
    (project := tmp_path / "project").mkdir()
    types = {"sh": SubagentType(command="sh", check=CHECK)}
    async with Session(["local"], subagents=types) as session:
        bad = await session.task("echo bad > f", "sh", files=project, merge=True)
        assert not (project / "f").exists()
        good = await session.task("echo good > f", "sh", files=project, merge=True)
    kept = session.agents[0].files
    assert "failed with exit status 1" in bad.error and str(kept) in bad.error
    assert (kept / "f").read_text() == "bad\n"
    assert (good.error, (project / "f").read_text()) == (None, "good\n")
    assert list_runs()[0].why_kept() == "the edits of sh-1 were never merged"


async def test_the_json_of_a_command_arrives_as_a_value():
    types = {"sh": SubagentType(command="sh", result_schema=COUNT)}
    async with Session(["local"], subagents=types) as session:
        printed, completed, wrong, prose, typed = await asyncio.gather(
            session.task("""echo '{"n": 1}'; echo noise >&2""", "sh"),
            session.task("""sandbank-agent complete --result '{"n": 2}'""", "sh"),
            session.task("""echo '{"n": "three"}'""", "sh"),
            session.task("echo four", "sh"),
            session.task("""echo '{"n": 5}'""", "sh", output_type=Count),
        )
        script = """print(agent.task('''echo '{"n": 6}' ''', "sh")["result"]["n"] + 1)"""
        parent = await session.spawn("parent", python(script), output_type=int)
        assert (await parent.wait()).result == 7
    assert (printed.result, completed.result, typed.result) == ({"n": 1}, {"n": 2}, Count(n=5))
    assert "$.n: 'three' is not of type 'integer'" in wrong.error
    assert "must be JSON" in prose.error


@pytest.mark.parametrize("model", MODELS.values())
async def test_a_model_mends_a_wrong_result_and_a_failed_check(session, monkeypatch, model):
    steps = [
        Call("final_result", n="one"),
        '```json\n{"n": 1}\n```',
        Call("Write", file_path="f", content="good"),
        Call("final_result", n=2),
    ]
    check = "grep -q good f || { echo the test is red; false; }"
    with ModelServer(turns({"Count": steps})) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        agent = await session.spawn(
            "a", model=model, prompt="Count.", output_type=Count, check=check
        )
        completion = await agent.wait()
    assert (completion.status, completion.result) == ("success", Count(n=2))
    last = server.last()
    assert "$.n: Input should be a valid integer" in last.said and "the test is red" in last.said
    assert json.dumps(Count.model_json_schema()) in last.system


async def test_a_model_that_never_passes_ends_within_its_steps(session, monkeypatch):
    with ModelServer(lambda _: "Done.") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        agent = await session.spawn(
            "a", model=MODELS["anthropic"], prompt="Go.", check="echo red; false", max_steps=2
        )
        completion = await agent.wait()
    assert completion.status == "failure"
    assert "after 2 steps" in completion.summary and completion.summary.endswith("red")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"result_schema": {"type": "thing"}}, "not a valid JSON Schema"),
        ({"result_schema": {"$ref": "https://example.com/schema"}}, "leads out of the schema"),
        ({"output_type": asyncio.Lock}, "a type that pydantic can read"),
        ({"output_type": int, "result_schema": COUNT}, "not both"),
    ],
)
def test_a_type_that_cannot_work_is_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        AgentSpec("a", "true", **options)

import json

import pytest
from pydantic_ai import Agent, FunctionToolset
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from sandbank_supervisor.agents.guard import PolicyToolset
from sandbank_supervisor.policy import Need, Person, Policy


def broken(*args):
    raise RuntimeError("s3cret")


def needs(args):
    return [Need(kind="http.egress", action="fetch", id="a.test", scope=args["text"])]


class Trial:
    """A model that calls the tool `Send` once."""

    def __init__(self):
        self.sent, self.records = [], []

    async def run(self, policy, *, metadata=None, effect=str, **options):
        async def send(text: str):
            self.sent.append(text)
            return effect(text)

        async def model(messages, info):
            self.offered = [tool.name for tool in info.function_tools]
            if len(messages) == 1:
                return ModelResponse([ToolCallPart("Send", {"text": "s3cret"})])
            return ModelResponse([TextPart(str(messages[-1].parts[0].content))])

        tools = FunctionToolset()
        tools.add_function(send, name="Send", metadata=metadata)
        options.setdefault("audit", self.records.append)
        guarded = PolicyToolset(tools, policy, working_directory="/w", agent="lead", **options)
        return (
            await Agent(FunctionModel(model, model_name="m"), toolsets=[guarded]).run("go")
        ).output

    @property
    def trail(self):
        assert "s3cret" not in json.dumps(self.records)
        assert all((r["agent"], r["model"]) == ("lead", "m") and r["run"] for r in self.records)
        return [f"{record['event']} {record['outcome']}" for record in self.records]


@pytest.fixture
def trial():
    return Trial()


async def test_an_allowed_call_runs_and_is_logged(trial):
    policy = Policy(grants=[{"kind": "http.egress", "id": "a.test"}])
    assert await trial.run(policy, metadata={"needs": needs}) == "s3cret"
    assert trial.trail == ["decision allowed", "call ok"]


async def test_a_tool_that_is_not_allowed_is_not_offered_and_a_call_is_logged(trial):
    await trial.run(Policy(allowed_tools=[]))
    assert (trial.offered, trial.sent, trial.trail) == ([], [], ["decision refused"])


async def test_grants_come_before_approval(trial):
    policy, asked = Policy(grants=[], require_approval=[{}]), []
    answer = await trial.run(policy, metadata={"needs": needs}, person=Person(asked.append))
    assert "no grant allows fetch http.egress a.test" in answer
    assert (asked, trial.sent, trial.trail) == ([], [], ["decision refused"])


@pytest.mark.parametrize("rule", [{}, {"tool": "Send"}, {"tool": "*", "kind": "*"}])
@pytest.mark.parametrize(
    "person", [None, Person(), Person(broken), Person(lambda _: False), Person(lambda _: "no")]
)
async def test_a_tool_with_no_needs_waits_for_a_real_yes(trial, rule, person):
    assert "refused" in await trial.run(Policy(require_approval=[rule]), person=person)
    assert (trial.sent, trial.trail) == ([], ["approval refused", "decision refused"])


@pytest.mark.parametrize(
    ("rules", "wish", "asks"),
    [
        ([{"kind": "http.egress", "id": "a.test", "action": "fetch"}], False, True),
        ([{"id": "b.test"}, {"tool": "Bash"}, {"action": "write"}], False, False),
        ([], True, True),
        ([], lambda args: args["text"] == "other", False),
    ],
)
async def test_the_person_sees_the_calls_that_match(trial, rules, wish, asks):
    seen = []

    async def approve(approval):
        seen.append((approval.agent, approval.tool, approval.args))
        return True

    metadata = {"needs": needs, "needs_approval": wish}
    await trial.run(Policy(require_approval=rules), metadata=metadata, person=Person(approve))
    assert seen == [("lead", "Send", {"text": "s3cret"})] * asks
    assert trial.trail == ["approval approved"] * asks + ["decision allowed", "call ok"]


async def test_a_yes_does_not_cover_a_target_that_changed_meanwhile(trial):
    paths = iter(["/w/a", "/etc/a"])
    metadata = {"needs": lambda _: [Need(kind="workspace.path", action="write", scope=next(paths))]}
    policy = Policy(require_approval=[{}])
    assert "changed" in await trial.run(policy, metadata=metadata, person=Person(lambda _: True))
    assert not trial.sent


@pytest.mark.parametrize(
    "options",
    [
        {"metadata": {"needs": broken}},
        {"metadata": {"needs": lambda _: None}},
        {"metadata": {"needs_approval": broken}},
        {"audit": broken},
    ],
)
async def test_a_hook_that_fails_is_a_no(trial, options):
    assert "refused" in await trial.run(Policy(), **options)
    assert not trial.sent
    assert trial.trail == ([] if "audit" in options else ["decision refused"])


async def test_failures_are_logged_without_their_words(trial):
    await trial.run(Policy(), effect=lambda text: {"error": text})
    with pytest.raises(RuntimeError):
        await trial.run(Policy(), effect=broken)
    assert trial.trail == ["decision allowed", "call failed"] * 2

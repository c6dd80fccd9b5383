"""A secret that an agent prints reaches nobody through the supervisor."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbank_supervisor import AgentSpec, JobSpec, Session, SubagentType, WorkspaceSpec
from sandbank_supervisor.redaction import Redactor
from support.agents import python

KEY = "made-up-4f9c1e7b2a"


async def test_a_failure_under_set_x_leaves_the_key_nowhere(home, tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOY_API_KEY", KEY)
    (tmp_path / "project").mkdir()
    workspace = WorkspaceSpec("project", files=tmp_path / "project")
    async with Session(["local"], workspace=workspace) as session:
        deploy, other = await session.spawn_all(
            [
                AgentSpec("deploy", 'set -x; false "$DEPLOY_API_KEY"', pass_env=["DEPLOY_API_KEY"]),
                AgentSpec("other", "sandbank-agent recv --wait 30"),
            ]
        )
        assert (await deploy.wait()).summary.endswith("+ false [secret]")
        assert "false [secret]" in (await other.wait()).summary
        record = await session.workspace.read(f"/.runs/{session.id}/deploy.json")
    assert b"false [secret]" in record
    files = [path for path in home.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


async def test_no_part_of_a_key_is_left_where_the_summary_or_a_write_cuts_it(session):
    halves = f"printf {KEY[:9]}; sleep 0.1; printf {KEY[9:]}"
    agent = await session.spawn("a", f"{halves}; printf %1990s end; exit 1", env={"API_KEY": KEY})
    assert "\n[secret] " in (await agent.wait()).summary
    assert agent.log.read_text().startswith("[secret] ")


async def test_a_result_loses_only_the_secrets_that_an_agent_was_given(monkeypatch):
    monkeypatch.setenv("HOST_PASSWORD", "never-given")
    types = {"echo": SubagentType(command="cat", env={"SORT_KEY": "created_at"})}
    async with Session(["local"], subagents=types) as session:
        await session.spawn("holder", "true", env={"API_KEY": KEY})
        result = await session.task(json.dumps(["created_at", "never-given", KEY]), "echo")
        failing = await session.spawn("failing", "echo created_at never-given; exit 1")
        assert (await failing.wait()).summary.endswith("created_at [secret]")
    assert json.loads(result.result) == ["created_at", "never-given", "[secret]"]
    assert not [agent for agent in session.agents if "never-given" in agent.log.read_text()]


async def test_by_default_an_agent_has_no_secret_to_send(each_session, monkeypatch):
    monkeypatch.setenv("DEPLOY_API_KEY", KEY)
    heard = []
    each_session.on_message(heard.append)
    await (
        await each_session.spawn(
            "a", python("import os; agent.send('orchestrator', 'env', dict(os.environ))")
        )
    ).wait()
    assert "SANDBANK_SANDBOX_NAME" in heard[0].payload
    assert KEY not in json.dumps(heard[0].payload)


async def test_what_an_agent_reports_itself_is_redacted_when_the_supervisor_passes_it_on(session):
    program = """
import asyncio, os, sandbank_agent
async def main(key):
    async with sandbank_agent.connect() as agent:
        await agent.call("events.emit", type="text", data={"text": key})
        async for job in agent.jobs():
            await job.fail({"error": key})
        await agent.complete("failure", f"bad {key}", {"keys": [key]})
asyncio.run(main(os.environ["API_KEY"]))
"""
    activities = []
    session.on_activity(activities.append)
    await session.add_jobs([JobSpec("deploy")])
    agent = await session.spawn("a", f"python3 -c '{program}'", env={"API_KEY": KEY})
    completion = await agent.wait()
    await session.close()
    assert (completion.summary, completion.result) == ("bad [secret]", {"keys": ["[secret]"]})
    assert [job.result for job in await session.list_jobs()] == [{"error": "[secret]"}]
    assert [activity.data for activity in activities] == [{"text": "[secret]"}]


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("PGPASSWORD", "correct horse", "[secret]"),
        ("DB_PASSWORD_PROD", "correct-horse", "[secret]"),
        ("github_token", "made-up-token\r\n", "[secret]\r\n"),
        ("STRIPE_KEY", "sk_made_up_4f9c1e7b2a", "[secret]"),
        ("DATABASE_URL", "postgres://me:p%40ssword1@db/app", "postgres://me:[secret]@db/app"),
        ("API_KEY", "short", None),
        ("SORT_KEY", "created_at", None),
        ("PARTITION_KEY", "customerId,2024-01-31", None),
        ("S3_KEY", "reports/2024/q1.csv", None),
        ("TOKENIZER", "bert-base-uncased", None),
        ("MAX_TOKENS", "10000000", None),
        ("PASSWORD_FILE", "/run/secrets/db", None),
    ],
)
def test_which_variables_are_secrets(name, value, shown):
    redactor = Redactor()
    redactor.add_environment({name: value})
    assert redactor.redact(value) == redactor.redact_data(value) == (shown or value)


def test_a_secret_is_also_hidden_when_it_is_escaped():
    redactor = Redactor()
    redactor.add_secret('it\'s "é"')
    escaped = r"""'it'\''s "é"' "it's \"\u00e9\"" it%27s%20%22%C3%A9%22"""
    assert redactor.redact(escaped) == """'[secret]' "[secret]" [secret]"""


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from(["s3cr3ts", "s3cr3ts-long", "s3 ", "é"])), st.integers(1, 20))
def test_a_stream_is_redacted_alike_however_it_is_cut(words, size):
    redactor = Redactor()
    redactor.add_secret("s3cr3ts")
    redactor.add_secret("s3cr3ts-long")
    data, shown, rest = "".join(words).encode(), b"", b""
    for start in range(0, len(data), size):
        safe, rest = redactor.redact_chunk(rest + data[start : start + size])
        shown += safe
    shown += redactor.redact_chunk(rest, last=True)[0]
    assert shown.decode() == redactor.redact_data(data.decode())

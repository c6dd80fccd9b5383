"""`secrets` and a list of hosts, as options of a session's agents."""

import os

import pytest

from sandbank_supervisor import (
    AgentSpec,
    ServiceSpec,
    Session,
    SubagentType,
    SupervisorError,
    TaskRefused,
)
from sandbank_supervisor.specs.subagents import child_spec
from sandbank_supervisor.specs.task import TaskRequest
from support.model_formats import INPUT_TOKENS, OUTPUT_TOKENS
from support.models import KEY, MODELS, Call, ModelServer, turns
from support.programs import require

FORGE = {"name": "FORGE_TOKEN", "url": "https://forge.invalid", "url_variable": "FORGE_URL"}
OPENAI_PROGRAM = """
import os, socket, sys, openai

assert os.environ["OPENAI_API_KEY"].startswith("sandbank-")
assert "sk-made" + "-up" not in str(os.environ)
assert socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))), "the service is in reach"

client, messages = openai.OpenAI(), [{"role": "user", "content": "Hello"}]
for _ in range(3):
    answer = client.chat.completions.create(model="gpt-4.1", messages=messages)
    print(answer.choices[0].message.content)
    chunks = client.chat.completions.create(model="gpt-4.1", messages=messages, stream=True)
    print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    print(client.responses.create(model="gpt-4.1", input=messages).output_text)
    events = client.responses.create(model="gpt-4.1", input=messages, stream=True)
    print("".join(event.delta for event in events if event.type == "response.output_text.delta"))
"""


@pytest.fixture
def server(monkeypatch):
    require("bwrap")
    with ModelServer(lambda request: "Hi there") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


async def test_the_openai_client_works_without_key_or_network_until_the_budget_ends(
    server, tmp_path, home
):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/ask.py").write_text(OPENAI_PROGRAM)
    five_calls = 5 * (INPUT_TOKENS + OUTPUT_TOKENS)
    async with Session(["bubblewrap"], max_tokens=five_calls) as session:
        command = f"python3 ask.py {server.url.rpartition(':')[2]}"
        options = {"secrets": ["OPENAI_API_KEY"], "files": tmp_path / "project", "restarts": 3}
        agent = await session.spawn("asker", command, **options)
        result = await agent.wait()
    assert (result.status, result.reason, agent.attempt) == ("failure", "budget", 1), result.summary
    assert result.summary.startswith("the budget is spent")
    assert agent.log.read_text().count("Hi there") == len(server.requests) == 5
    assert agent.usage.tokens == five_calls and agent.usage.cost > 0
    assert not [p for p in home.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


async def test_a_commands_summary_is_its_own_output_alone(server):
    require("curl")
    body = '{"model": "gpt-4.1", "input": [{"role": "user", "content": "Hello"}]}'
    call = f"""curl -fso /dev/null -H "Authorization: Bearer $OPENAI_API_KEY" -d '{body}'"""
    command = f"printf be; {call} $OPENAI_BASE_URL/responses; curl -s https://b.invalid; echo gun"
    async with Session(["bubblewrap"]) as session:
        agent = await session.spawn("a", command, network=["a.invalid"], secrets=["OPENAI_API_KEY"])
        assert (await agent.wait()).summary == "begun"
    assert agent.usage.tokens and "\nnetwork-refusal {" in agent.log.read_text()


async def test_a_refusal_is_an_event_and_part_of_the_failure(server):
    require("curl")
    activities = []
    async with Session(["bubblewrap"]) as session:
        session.on_activity(activities.append)
        agent = await session.spawn("a", "curl -sS https://other.invalid", network=["one.invalid"])
        result = await agent.wait()
    assert 'add "other.invalid" to `network`' in result.summary
    [refusal] = [each.data for each in activities if each.type == "network-refusal"]
    assert (refusal["host"], refusal["port"]) == ("other.invalid", 443)


async def test_a_model_is_told_what_it_can_reach_and_what_was_refused(server):
    require("curl")
    line = 'echo "$OPENAI_API_KEY"; curl -s https://other.invalid'
    server.script = turns({"listed": [Call("Bash", command=line), "done"], "offline": ["done"]})
    model = MODELS["anthropic"]
    web = ServiceSpec("python3 -m http.server -b 127.0.0.1 8000", 8000)
    async with Session(["bubblewrap"], services={"web": web}) as session:
        options = {"network": ["one.invalid"], "secrets": ["OPENAI_API_KEY"], "services": ["web"]}
        await session.spawn("a", model=model, prompt="listed", **options)
        await session.spawn("b", model=model, prompt="offline")
        await session.wait_all()
    listed = server.last("listed")
    assert "only these hosts: one.invalid" in listed.system and "$OPENAI_BASE_URL" in listed.system
    assert "sandbank-" in str(listed.results) and 'add "other.invalid"' in str(listed.results)
    assert "The service web listens at 127.0.0.1:8000" in listed.system
    assert "has no network" in server.last("offline").system


async def test_a_missing_secret_stops_every_agent_from_starting(session, monkeypatch, tmp_path):
    monkeypatch.delenv("GEMINI_API_KEY", raising=False)
    monkeypatch.setenv("GEMINI_APIKEY", KEY)
    first = AgentSpec("first", f"touch {tmp_path}/started")
    with pytest.raises(SupervisorError, match=r"GEMINI_API_KEY is not set \(.* GEMINI_APIKEY\?"):
        await session.spawn_all([first, AgentSpec("b", "true", secrets=["GEMINI_API_KEY"])])
    assert not os.path.exists(tmp_path / "started")


async def test_a_misspelt_pass_env_gets_one_warning(session, monkeypatch, caplog):
    monkeypatch.setenv("DATABASE_URL", "here")
    names = ["DATABSE_URL", "NOT_SET?", "DATABASE_URL?"]
    for name in "ab":
        agent = await session.spawn(name, 'echo "$DATABASE_URL"', pass_env=names)
        assert (await agent.wait()).summary == "here"
    [warning] = caplog.messages
    assert "DATABSE_URL is not set (did you mean DATABASE_URL?)" in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"secrets": ["OPENAI_APIKEY"]}, 'Did you mean "OPENAI_API_KEY"'),
        ({"secrets": ["sk-hidden"]}, "For any other, write a table"),
        ({"secrets": "OPENAI_API_KEY"}, "expected a list"),
        ({"secrets": [5]}, r"secrets\[0\]: expected a key's name, or a table"),
        ({"secrets": [{**FORGE, "name": "OPENAI_API_KEY"}]}, "counts against the budget"),
        ({"secrets": [{**FORGE, "name": "SANDBANK_ADMIN_TOKEN"}]}, "a variable of your own"),
        ({"secrets": [{**FORGE, "url": "https://a:hidden@b"}]}, r"secrets\[0\].url: .* no login"),
        ({"secrets": [{**FORGE, "heder": "X"}]}, "Did you mean 'header'"),
        ({"secrets": [{**FORGE, "allow": ["/repos"]}]}, "a method and a path"),
        ({"secrets": [FORGE], "pass_env": ["FORGE_TOKEN?"]}, "remove it from `pass_env`"),
        ({"secrets": ["GEMINI_API_KEY", "GOOGLE_API_KEY"]}, "BASE_URL is set by GOOGLE_API"),
        ({"network": "example.com"}, "a list of hosts"),
        ({"network": ["https://a:hidden@example.com"]}, "without a scheme"),
        ({"network": ["*"]}, "network = true"),
        ({"network": ["a.*.com"]}, "expected a host"),
        ({"network": ["example.com:0"]}, "a port is from 1"),
        ({"network": ["127.0.0.1"]}, "needs a port"),
        ({"network": ["127.0.0.1:80"]}, "below 1024"),
        ({"network": ["localhost:5432"]}, 'write "127.0.0.1:5432"'),
    ],
)
def test_a_mistake_is_explained(options, message):
    with pytest.raises(ValueError, match=message) as raised:
        AgentSpec("a", "true", **options)
    assert "hidden" not in str(raised.value)


def test_a_list_of_hosts_is_normalised():
    spec = AgentSpec("a", "true", network=[" Example.COM. "])
    assert spec.network == ["example.com"]
    assert AgentSpec("a", "true", network=[]).network is False


def test_a_child_stays_within_its_parent():
    hosts = ["*.example.org", "example.com", "127.0.0.1:5432"]
    parent = AgentSpec("a", "true", network=hosts, secrets=["OPENAI_API_KEY", FORGE])

    def child(**options):
        return child_spec(TaskRequest("Go"), SubagentType(command="cat", **options), parent)

    assert (child().network, child().secrets) == (parent.network, parent.secrets)
    fewer = ["a.b.example.org", "*.b.example.org", "example.com:443"]
    assert (child(network=fewer).network, child(secrets=[]).secrets) == (fewer, [])
    for more in (
        {"network": True},
        {"network": ["example.org"]},
        {"network": ["badexample.org"]},
        {"network": ["*.example.com"]},
        {"network": ["example.com:22"]},
        {"secrets": ["GEMINI_API_KEY"]},
        {"secrets": [{**FORGE, "url": "https://other.invalid"}]},
    ):
        with pytest.raises(TaskRefused, match="which its parent lacks"):
            child(**more)

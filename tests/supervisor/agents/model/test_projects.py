"""Model agents in projects as people have them, through the providers' real clients."""

import base64
import io
import json
from functools import partial

import pytest
from PIL import Image

from sandbank_supervisor import AgentSpec, Session, SubagentType
from sandbank_supervisor.agents.model.transcript import Transcript
from sandbank_supervisor.agents.skills import SkillError
from sandbank_supervisor.policy import Policy
from support.command import Sandbank
from support.models import MODELS, Call, turns

CLAUDE = MODELS["anthropic"]


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)


def skill(name, more=""):
    return f"---\nname: {name}\ndescription: Use when: always\n{more}---\nSteps of {name}."


async def lead(session, project, model=CLAUDE, **options):
    agent = await session.spawn("lead", model=model, prompt="Lead.", files=project, **options)
    assert (await agent.wait(40)).status == "success"
    return agent


@pytest.mark.parametrize("model", MODELS.values())
async def test_read_shows_an_image(session, server, project, model):
    Image.new("RGB", (30, 20), "red").save(png := io.BytesIO(), "PNG")
    write(project, {"shot.png": png.getvalue()})
    server.script = turns({"Lead": [Call("Read", file_path="shot.png"), "It is red."]})
    agent = await lead(session, project, model, result_cache=True)

    data = base64.b64encode(png.getvalue()).decode()
    source = {"data": data, "media_type": "image/png", "type": "base64"}
    block = json.dumps(source if model == CLAUDE else f"data:image/png;base64,{data}")
    assert json.dumps(server.last().body, sort_keys=True).count(block) == 1
    stored = Transcript(agent.log.parent / "conversation.jsonl")
    stored.load()
    assert [file.data for file in stored.messages[2].parts[0].files] == [png.getvalue()]


async def test_write_does_not_erase_the_edit_of_a_task(server, project, model):
    write(project, {"f": b"\xef\xbb\xbfone\r\n"})
    read = partial(Call, "Read", file_path="f")
    overwrite = partial(Call, "Write", file_path="f")
    task = Call("Task", description="append", prompt="Append.", subagent_type="append")
    steps = [read(), task, overwrite(content="ONE\n"), read(), overwrite(content="ONE\ntwo\n")]
    server.script = turns({"Lead": [*steps, "Done."]})
    types = {"append": SubagentType(command=r"printf 'two\r\n' >> f")}
    async with Session(subagents=types) as session:
        agent = await lead(session, project, model)
    _, _, refused, again, _ = server.last().results
    assert "changed since you last saw it" in refused["error"]
    assert again["content"] == "1\tone\n2\ttwo"
    assert (agent.files / "f").read_bytes() == b"\xef\xbb\xbfONE\r\ntwo\r\n"


async def test_following_the_offsets_shows_every_line(session, server, project, model):
    lines = [f"{n:04}".ljust(78, "x") for n in range(700)]
    write(project, {"f": "\n".join(lines)})

    def script(request):
        if not request.results:
            return Call("Read", file_path="f")
        if note := request.results[-1].get("note"):
            return Call("Read", file_path="f", offset=int(note.split("offset=")[1].rstrip(".")))
        return "Read it all."

    server.script = script
    await lead(session, project, model)
    shown = "\n".join(result["content"] for result in server.last().results)
    assert shown.split("\n") == [f"{n}\t{line}" for n, line in enumerate(lines, 1)]


async def test_an_import_does_not_get_round_the_policy(session, server, project):
    write(project, {"CLAUDE.md": "@docs/a.md @private/b.md", "docs/a.md": "rule-a"})
    write(project, {"private/b.md": "rule-b"})
    server.script = lambda request: "Done."
    await lead(session, project, policy=Policy(readable_paths=["docs"]))
    assert "rule-a" in server.last().system and "rule-b" not in server.last().system


async def test_a_skipped_skill_is_named_once_for_all_agents(server, project, caplog):
    write(project, {".claude/skills/bad/SKILL.md": "No front matter."})
    server.script = lambda request: "Done."
    async with Session(["local"]) as session:  # Here each agent sees its folder at another path.
        await session.spawn_all(
            [AgentSpec("a", model=CLAUDE, prompt="Go", files=project, replicas=2)]
        )
        await session.wait_all(40)
    [warning] = caplog.messages
    assert warning.startswith("warning: skipped the skill .claude/skills/bad/SKILL.md: it must")


async def test_a_listed_skill_that_is_invalid_stops_the_session(tmp_path):
    write(tmp_path, {"skills/bad/SKILL.md": "---\nname: bad\n---\n"})
    with pytest.raises(SkillError, match=r"bad/SKILL\.md: it needs a `description`"):
        await Session(skills=[tmp_path / "skills"]).__aenter__()


def test_a_team_uses_the_skills_and_sub_agents_of_a_claude_code_project(server, tmp_path):
    sandbank = Sandbank(tmp_path)
    write(tmp_path, {"shared/My Tool/SKILL.md": skill("My Tool"), "shared/My Tool/run": "echo ran"})
    (tmp_path / "shared/My Tool/run").chmod(0o755)
    reviewer = (
        "---\nname: reviewer\ndescription: Use for: reviews\ntools: Read, Grep\nmodel: opus\n"
    )
    team = f"""
        profiles = ".claude/agents"
        skills = ["../shared"]
        agents.lead = {{ model = "{CLAUDE}", prompt = "Lead." }}
    """
    files = {
        ".claude/agents/reviewer.md": f"{reviewer}---\nFind faults.",
        ".claude/agents/broken.md": "Nothing.",
        ".claude/skills/deploy/SKILL.md": skill("deploy", "disable-model-invocation: true\n"),
        ".agents/skills/bad/SKILL.md": "Nothing.",
        "team.toml": team,
    }
    write(sandbank.folder, files)
    steps = [
        [Call("Skill", name="My Tool"), Call("Skill", name="deploy")],
        Call("Bash", command="'.sandbank/skills/My Tool/run'; git status --porcelain"),
        Call("Task", description="review", prompt="Review.", subagent_type="reviewer"),
    ]
    server.script = turns({"Lead": [*steps, "Done."], "Review": ["Fine."]})
    done = sandbank("run", env=server.env)

    assert done.returncode == 0, done.stderr
    assert done.stderr.count("skipped the skill .agents/skills/bad/SKILL.md") == 1
    assert done.stderr.count("skipped the sub-agent file") == 1
    loaded, withheld, ran, _ = server.last("Lead").results
    assert loaded["instructions"] == "Steps of My Tool."
    assert "No skill is named 'deploy'" in withheld["error"]
    assert "deploy" not in server.last("Lead").system
    assert ran["stdout"] == "ran\n"
    child = server.last("Review")
    assert "Find faults." in child.system and set(child.tools) == {"Read", "Grep", "Fail"}

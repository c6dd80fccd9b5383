import json
import os
import subprocess
from functools import partial
from urllib.parse import quote

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from sandbank_supervisor.agents.skills import (
    SkillError,
    fetch_skill,
    install,
    install_skills,
    skill_toolset,
)
from sandbank_supervisor.agents.skills.skill import parse_skill
from support.canned import canned
from support.programs import require

TEXT = """---
name: pdf
description: Fills in forms, café menus too.
metadata:
  version: 1.10
allowed-tools: Read Bash(git add:*)
---
Step one.
---
Step two.
"""
WHERE = "pdf/SKILL.md"
TREE = "/repos/o/r/git/trees/main?recursive=1"
FILES = {"SKILL.md": TEXT.encode(), "bin/run": b"#!/bin/sh\r\n", "é #1.png": bytes(range(256))}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_skill_reads_the_same_however_it_was_saved(encoding, newline):
    text = TEXT.replace(": ", ":\xa0") + "\nEnd."
    skill = parse_skill(text.replace("\n", newline).encode(encoding), WHERE)
    assert skill.description == "Fills in forms, café menus too."
    assert skill.metadata == {"version": "1.10"}
    assert skill.instructions == "Step one.\n---\nStep two.\n\nEnd."


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.replace("description", "about"), "needs a `description`"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        ("---\n- a\n---\n", "must have the lines"),
        pytest.param(TEXT * 3000, "is over", id="huge"),
        pytest.param(TEXT.replace("1.10", "[" * 240_000), "over 32,768 bytes", id="long-head"),
        pytest.param(TEXT.replace("1.10", "[" * 20_000), "at most 16 levels", id="brackets"),
        pytest.param(TEXT.replace("1.10", "\n    " + "- " * 999), "at most 16 levels", id="dashes"),
    ],
)
def test_an_invalid_skill_is_reported_with_its_cause(content, cause):
    with pytest.raises(SkillError, match=f"{WHERE}: .*{cause}"):
        parse_skill(content, WHERE)


@pytest.mark.parametrize(
    ("old", "new", "field", "value"),
    [
        ("name: pdf", "name: other", "name", "other"),
        ("name: pdf", "name: PDF  Forms", "name", "PDF Forms"),
        ("name: pdf", "", "name", "pdf"),
        ("Fills in forms,", "x" * 3000, "description", f"{'x' * 3000} café menus too."),
        ("Fills in forms,", "Use when:\n  a", "description", "Use when: a café menus too."),
        ("Fills in forms,", "Use when: a", "description", "Use when: a café menus too."),
        ("Fills in forms,", '"Forms" and', "description", '"Forms" and café menus too.'),
        ("version: 1.10", "text", "metadata", {}),
    ],
    ids=range(8),
)
def test_a_skill_loads_as_people_write_it(old, new, field, value):
    skill = parse_skill(TEXT.replace(old, new), WHERE)
    assert getattr(skill, field) == value
    assert skill.allowed_tools == ("Read", "Bash(git add:*)")


async def test_the_tool_gives_the_body_or_lists_the_names():
    async def model(messages, info):
        calls = [ToolCallPart("Skill", {"name": name}) for name in ("pdf", "doc")]
        return ModelResponse(calls if len(messages) == 1 else [TextPart("done")])

    agent = Agent(FunctionModel(model), toolsets=[skill_toolset([parse_skill(TEXT, WHERE)])])
    known, unknown = (part.content for part in (await agent.run("go")).all_messages()[2].parts)
    assert known["instructions"].startswith("Step one.")
    assert known["allowed_tools"] == ["Read", "Bash(git add:*)"]
    assert "Skills: pdf" in unknown["error"]


@pytest.fixture
def github():
    """The pages of a stand-in for GitHub, with hashes from git itself."""
    require("git")
    pages = {}
    tree = [{"path": "skills/pdf/bin", "mode": "040000", "sha": ""}]
    tree.append({"path": "skills/pdf-two/SKILL.md", "mode": "100644", "sha": ""})
    for name, content in FILES.items():
        sha = subprocess.check_output(["git", "hash-object", "--stdin"], input=content)
        mode = "100755" if name == "bin/run" else "100644"
        tree.append({"path": f"skills/pdf/{name}", "mode": mode, "sha": sha.decode().strip()})
        pages[quote(f"/o/r/main/skills/pdf/{name}")] = content
    pages[TREE] = json.dumps({"tree": tree, "truncated": False}).encode()
    return pages


async def fetch(pages, reference="o/r/pdf"):
    with canned(pages) as (url, _):
        return await fetch_skill(reference, api_url=url, raw_url=url)


async def test_a_remote_skill_replaces_the_old_one_byte_for_byte(github, sandbox, workdir):
    await install_skills(sandbox, {"pdf": {"SKILL.md": TEXT, "old": "x"}})
    [skill] = await install_skills(sandbox, {"pdf": await fetch(github)}, folders=["-out/a b"])
    folder = workdir / ".skills/pdf"
    files = [path for path in (workdir / ".skills").rglob("*") if path.is_file()]
    assert {str(path.relative_to(folder)): path.read_bytes() for path in files} == FILES
    assert os.access(folder / "bin/run", os.X_OK) and (workdir / "-out/a b").is_dir()
    assert await sandbox.read_file(skill.location) == TEXT.encode()


@pytest.mark.parametrize(
    ("page", "old", "new", "cause"),
    [
        ("/o/r/main/skills/pdf/bin/run", b"\r", b"", "does not match its git hash"),
        (TREE, b"bin/run", b"gone", "HTTP 404"),
        (TREE, b"false", b"true", "too large to list"),
        (TREE, b"100755", b"120000", "is a link"),
        (TREE, b"SKILL", b"README", "has no skills/pdf/SKILL.md"),
        (TREE, b"{", b"<", "did not answer with a git tree"),
    ],
)
async def test_a_remote_skill_arrives_whole_or_fails(github, page, old, new, cause):
    github[page] = github[page].replace(old, new)
    with pytest.raises(SkillError, match=cause):
        await fetch(github)


async def test_listed_skills_come_from_folders_and_github(github, tmp_path, monkeypatch):
    own = tmp_path / "own"
    own.mkdir()
    for name, text in {"skill.md": TEXT, ".env": "KEY=made-up", "notes": "n"}.items():
        (own / name).write_text(text)
    with canned(github) as (url, _):
        monkeypatch.setattr(install, "fetch_skill", partial(fetch_skill, api_url=url, raw_url=url))
        skills = await install.load_skills(["github:o/r/pdf", str(own)])
    assert skills["pdf"].files == FILES
    assert skills["own"].files == {"SKILL.md": TEXT.encode(), "notes": b"n"}
    (own / "link").symlink_to("../elsewhere")
    with pytest.raises(SkillError, match="link that leads out"):
        await install.load_skills([str(own)])


@pytest.mark.parametrize("reference", ["o/pdf", "o/../pdf", "o/r?/pdf", "o/r/x/pdf"])
async def test_a_reference_has_three_plain_parts(reference):
    with pytest.raises(SkillError, match="OWNER/REPO/NAME"):
        await fetch({}, reference)


async def test_paths_that_escape_are_refused(sandbox, workdir, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    for path in "../outside/a", f"{outside}/a", "a/../../b":
        for skills, folders in [
            ({"pdf": {"SKILL.md": TEXT, path: ""}}, []),
            ({path: TEXT}, []),
            ({"pdf": TEXT}, [path]),
        ]:
            with pytest.raises(SkillError, match="must be"):
                await install_skills(sandbox, skills, folders=folders)
    assert not list(workdir.iterdir())
    for link in "out", ".skills":
        (workdir / link).symlink_to(outside)
        with pytest.raises(SkillError, match=f"{link} is a link"):
            await install_skills(sandbox, {"pdf": TEXT}, folders=["out/a"])
        (workdir / link).unlink()
    assert not list(outside.iterdir())

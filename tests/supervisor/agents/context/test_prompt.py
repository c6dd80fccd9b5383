import os
import re

import pytest

from sandbank_supervisor.agents.context import ContextOptions, gather
from support.programs import require


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)


def skill(name, description):
    return f"---\nname: {name}\ndescription: {description}\n---\nThe body."


async def test_instructions_run_from_the_repository_down(sandbox, workdir, tmp_path):
    write(tmp_path, {"global.md": "rule-0"})
    files = {
        "AGENTS.md": "above",
        "r/.git": "",
        "r/AGENTS.md": "\ufeffrule-1\r\n",
        "r/CLAUDE.md": "shadowed",
        "r/a/b/CLAUDE.md": "rule-2 é".encode("utf-16"),
        "r/a/b/c/AGENTS.md": "below",
    }
    write(workdir, files)
    context = await gather(sandbox, "r/a/b", ContextOptions(global_path=f"{tmp_path}/global.md"))
    inside = [f"{sandbox.workdir}/r/{path}" for path in ("AGENTS.md", "a/b/CLAUDE.md")]
    assert context.sources == [f"{tmp_path}/global.md", *inside]
    lines = context.prompt.split("\n")
    assert [line for line in lines if "rule-" in line] == ["rule-0", "rule-1", "rule-2 é"]
    assert context.problems == []
    assert context.system_prompt({"Read": "Look first."}).endswith("- Read: Look first.")


async def test_cuts_and_missing_files_are_reported(sandbox, workdir, tmp_path):
    write(workdir, {"AGENTS.md": "é" * 100})
    options = ContextOptions(max_bytes=5, global_path=f"{tmp_path}/none.md")
    context = await gather(sandbox, None, options)
    assert "\néé\n[The rest" in context.prompt
    missing, cut = context.problems
    assert "none.md: No such file" in missing and "cut after 5 bytes" in cut


async def test_a_pipe_on_the_host_is_reported_instead_of_read(sandbox, tmp_path):
    (tmp_path / "pdf").mkdir()
    os.mkfifo(pipe := tmp_path / "pdf/SKILL.md")
    options = ContextOptions(global_path=str(pipe), skill_paths=[str(tmp_path)])
    problems = (await gather(sandbox, None, options)).problems
    problem = f"{pipe}: expected a regular file, not a folder, a pipe or a device"
    assert problems == [f"skipped the skill {problem}", problem]


async def test_the_environment_is_the_sandboxs_and_takes_one_command(sandbox, monkeypatch):
    require("git")
    await sandbox.exec("git init -q -b 'a<b' && touch one two")
    started, start = [], sandbox.start
    monkeypatch.setattr(sandbox, "start", lambda *a, **k: started.append(a) or start(*a, **k))
    prompt = (await gather(sandbox, None, ContextOptions(environment={"team": "x&y"}))).prompt
    assert len(started) == 1
    assert f"<cwd>{sandbox.workdir}</cwd>" in prompt.replace("&#x27;", "'")
    for field in "timezone>XYZ<", "git_branch>a&lt;b<", "git_changed_files>2<", "team>x&amp;y<":
        assert field in prompt


@pytest.mark.parametrize("swapped", [False, True])
async def test_the_first_skill_of_a_name_wins_and_invalid_ones_are_reported(
    sandbox, workdir, tmp_path, swapped
):
    write(workdir, {".skills/a/SKILL.md": skill("a", "<near>"), ".skills/bad/SKILL.md": "text"})
    shared = tmp_path / "home/skills"
    write(shared, {"a/SKILL.md": skill("a", "<far>"), "b/skill.md": skill("b", "other")})
    paths = [str(shared), ".skills"] if swapped else None
    context = await gather(sandbox, None, ContextOptions(skill_paths=paths))
    assert [each.name for each in context.skills] == ["a", "b"]
    assert f"&lt;{'far' if swapped else 'near'}&gt;" in context.prompt
    assert "The body" not in context.prompt
    [problem] = context.problems
    assert ".skills/bad/SKILL.md: it must start with YAML front matter" in problem


async def test_a_skill_from_the_host_comes_with_its_scripts(sandbox, tmp_path):
    write(tmp_path / "home/skills/a", {"SKILL.md": skill("a", "d"), "run": "echo ran", ".env": ""})
    [found] = (await gather(sandbox)).skills
    folder = os.path.dirname(found.location)
    assert folder.startswith(sandbox.workdir)
    assert await sandbox.read_dir(folder) == ["SKILL.md", "run"]


async def test_skills_are_found_where_other_tools_keep_them(sandbox, workdir):
    files = {
        ".agents/skills/one/SKILL.md": skill("<One>", "d" * 5000),
        ".agents/skills/two/SKILL.md": skill("same", "second"),
        ".claude/skills/two/SKILL.md": skill("same", "a copy"),
        ".claude/skills/three/SKILL.md": skill("same", "third"),
        ".claude/skills/hidden/SKILL.md": skill("hidden", "x\ndisable-model-invocation: True"),
    }
    write(workdir, files)
    context = await gather(sandbox)
    assert [each.name for each in context.skills] == ["<One>", "same", "three"]
    assert "<name>&lt;One&gt;</name>" in context.prompt and "d" * 2049 not in context.prompt
    assert context.problems == []


async def test_imports_are_followed_within_the_sandbox(sandbox, workdir, tmp_path):
    write(tmp_path, {"outside.md": "rule-outside"})
    (workdir / "link.md").symlink_to(tmp_path / "outside.md")
    claude = (
        "See @docs/a.md, and @my\\ notes. Ask @alice or me@code.md about `x @code.md`.\r\n"
        "```\r\n@code.md\r\n```\r\n@gone.md @../outside.md @link.md @~/mine.md @1.md"
    )
    files = {
        "CLAUDE.md": claude,
        "docs/a.md": "rule-a @b.md",
        "docs/b.md": "rule-b @a.md @../CLAUDE.md".encode("utf-16"),
        "my notes": "rule-c",
        "code.md": "rule-code",
        **{f"{n}.md": f"@{n + 1}.md" for n in range(1, 7)},
    }
    write(workdir, files)
    context = await gather(sandbox)
    assert re.findall(r"rule-\w+", context.prompt) == ["rule-a", "rule-b", "rule-c"]
    assert context.sources[-1].endswith("/5.md")
    outside = "it is outside the agent's folder"
    assert [problem.partition("the import ")[2] for problem in context.problems] == [
        "@gone.md: there is no such file",
        *(f"@{path}: {outside}" for path in ("../outside.md", "link.md", "~/mine.md")),
        "@6.md: imports nest at most 5 deep",
    ]

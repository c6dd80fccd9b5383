"""`profiles` as a folder of Claude Code's sub-agent files."""

import pytest

from sandbank_supervisor import Session
from sandbank_supervisor.specs.tools import DEFAULT_TOOLS


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("PARALLEL_API_KEY", raising=False)

    def load(files, encoding="utf-8"):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text.encode(encoding))
        return Session(profiles=tmp_path).subagents

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_becomes_a_type(load, encoding, caplog):
    text = (
        "---\r\nname: Code Reviewer\r\ndescription: Use it. Context: a café\r\n  user: hello\r\n"
        "model: sonnet\r\nmaxTurns: 7\r\ncolor: red\r\n---\r\n\r\nFind faults.\r\n"
    )
    other = "---\nmodel: openai:gpt-4.1\n---\n"
    types = load({"sub/r.md": text, "other.MD": other, "README.md": "About."}, encoding)
    reviewer = types["Code-Reviewer"]
    assert reviewer.description == "Use it. Context: a café user: hello"
    assert (reviewer.system_prompt, reviewer.max_steps) == ("Find faults.", 7)
    assert (reviewer.model, reviewer.tools) == (None, None)
    assert types["other"].model == "openai:gpt-4.1"
    assert (len(types), caplog.messages) == (2, [])


def without(*names):
    return [name for name in DEFAULT_TOOLS if name not in names]


@pytest.mark.parametrize(
    ("lines", "tools", "left_out"),
    [
        ("tools: Read, grep, Agent, MultiEdit", ["Read", "Grep", "Task", "Edit"], ""),
        ("tools:\n  - Read\n  - Glob", ["Read", "Glob"], ""),
        ("tools: []", [], ""),
        ("tools: *", None, ""),
        ("tools: Read, Bash(git diff:*), WebFetch", ["Read"], "Bash(git diff:*), WebFetch"),
        ("tools: mcp__db__query", [], "mcp__db__query"),
        ("tools: Read, Bash\ndisallowedTools: Bash(rm:*)", ["Read"], ""),
        ("disallowedTools: Write, Edit", without("Write", "Edit"), ""),
        ("permissionMode: plan", without("Bash", "Write", "Edit"), ""),
        ("permissionMode: Plan", without("Bash", "Write", "Edit"), ""),
        ("disallowedTools: agent, multiedit", without("Task", "Edit"), ""),
    ],
)
def test_a_type_never_gets_more_tools_than_its_file_allows(load, caplog, lines, tools, left_out):
    assert load({"a.md": f"---\ndescription: Note: this\n{lines}\n---\nWork."})["a"].tools == tools
    assert caplog.text.partition("not get these tools: ")[2].strip() == left_out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Only prose.", "must start with YAML front matter"),
        ("---\nname: a\n---\n", "an earlier file has the name 'a'"),
        ("---\nmaxTurns: many\n---\n", "expected a whole number"),
        ("---\nhooks:\n  PreToolUse: [guard]\n---\n", "`hooks`"),
    ],
)
def test_a_file_that_cannot_be_used_is_skipped_and_named(load, caplog, text, cause):
    assert list(load({"a.md": "---\nname: a\n---\n", "b.md": text})) == ["a"]
    [warning] = caplog.messages
    assert "b.md: " in warning and cause in warning

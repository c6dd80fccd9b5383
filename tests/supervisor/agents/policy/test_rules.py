import itertools
import subprocess
import sys

import pytest
from pydantic import ValidationError

from sandbank_supervisor.policy import Need, Policy


def file(path, action="read"):
    return Need(kind="workspace.path", action=action, scope=path)


def allows(policy, need):
    return policy.objection(need, "/w[1]") is None


def test_unset_allows_all_and_empty_allows_none():
    assert Policy().allows_tool("Bash")
    assert not Policy(allowed_tools=[]).allows_tool("Bash")
    for field, action in ("readable_paths", "read"), ("writable_paths", "write"), ("grants", "x"):
        assert allows(Policy(), file("a", action))
        assert not allows(Policy(**{field: []}), file("a", action))
    assert allows(Policy(writable_paths=[]), file("a"))


@pytest.mark.parametrize(
    ("pattern", "path", "allowed"),
    [
        ("src", "/w[1]/src/a/b", True),
        ("./src/", "src", True),
        ("src", "/w[1]/src-old/a", False),
        ("src", "src/../secret", False),
        (".", "/w1/a", False),
        (".", "/w[1]/a", True),
        ("../other", "/other/a", True),
        ("/", "/etc/a", True),
        ("*.md", "a.md", True),
        ("*.md", "docs/a.md", False),
        ("**/*.md", "a.md", True),
        ("**/*.md", "docs/x/a.md", True),
        ("**", "/etc/a", False),
        ("app/[id]", "app/[id]/page", True),
        ("src/a", "src", False),
    ],
)
def test_scopes_compare_by_whole_segments(pattern, path, allowed):
    assert allows(Policy(readable_paths=[pattern]), file(path)) is allowed
    assert allows(Policy(grants=[{"kind": "*", "scope": pattern}]), file(path)) is allowed


@pytest.mark.parametrize(
    ("grant", "allowed"),
    [
        ({}, True),
        ({"id": "*", "scope": "*", "actions": ["*"]}, True),
        ({"actions": ["search"]}, True),
        ({"id": "example.com"}, False),
        ({"scope": "/"}, False),
        ({"actions": []}, False),
        ({"actions": ["fetch"]}, False),
        ({"kind": "workspace.path"}, False),
    ],
)
def test_a_need_without_id_or_scope_fails_a_narrower_grant(grant, allowed):
    policy = Policy(grants=[{"kind": "http.egress", **grant}])
    assert allows(policy, Need(kind="http.egress", action="search")) is allowed


def test_a_descendant_has_just_what_it_and_all_its_ancestors_have():
    policies = [
        Policy(),
        Policy(allowed_tools=["Read"], writable_paths=["src"]),
        Policy(allowed_tools=["Read", "Bash"], writable_paths=["**/*.py"]),
        Policy(grants=[{"kind": "*", "actions": ["read"]}], require_approval=[{"tool": "Bash"}]),
    ]
    paths = ["src/a.py", "src/a.md", "b.py"]
    for line in itertools.product(policies, repeat=3):
        a, b, c = line
        for narrowed in a.narrow(b).narrow(c), a.narrow(b.narrow(c)):
            last = Policy.model_validate_json(narrowed.model_dump_json())
            for tool in "Read", "Bash", "Task":
                assert last.allows_tool(tool) == all(each.allows_tool(tool) for each in line)
                assert last.asks(tool, []) == any(each.asks(tool, []) for each in line)
            for need in itertools.starmap(file, itertools.product(paths, ["read", "write"])):
                assert allows(last, need) == all(allows(each, need) for each in line)


@pytest.mark.parametrize(
    "bad", [{"allowed_tool": []}, {"allowed_tools": "Read"}, {"writable_paths": [""]}]
)
def test_a_slip_is_an_error_and_not_an_open_policy(bad):
    with pytest.raises(ValidationError):
        Policy(**bad)


def test_the_settings_import_without_the_extra():
    code = (
        "import sys; sys.modules.update(pydantic_ai=None, yaml=None, httpx2=None)\n"
        "from sandbank_supervisor.policy import Policy, TerminalPerson\n"
        "from sandbank_supervisor.agents import ContextOptions"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

import json
import shlex
import shutil
import signal
from pathlib import Path

import pytest

import sandbank_agent
from sandbank_supervisor.specs.team import TeamFileError, load_team
from support.programs import require
from support.relay import until


def agents(**commands):
    return "".join(f"agents.{name}.command = '''{line}'''\n" for name, line in commands.items())


def follow(sandbank, report, command):
    words = shlex.split(report["workspace"]["commands"][command])
    done = sandbank.here(*words[1:])
    assert done.returncode == 0, done.stderr
    return Path(words[-1])


def test_three_agents_edit_a_source_tree_at_once_and_one_is_killed(sandbank, team):
    require("bwrap")
    source = sandbank.folder / "client"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(sandbank_agent.__file__).parent, source, ignore=ignore)
    before = (source / "inbox.py").read_text()
    (sandbank.folder / ".env").write_text("KEY=made-up")
    (sandbank.folder / ".gitignore").write_text("*.log\n")
    after_the_third = "sandbank-agent recv --wait 30 | grep -q agent.failed || exit; "
    team(
        agents(
            head=f"{after_the_third}sed -i '1i # head' client/inbox.py; echo x > build.log",
            tail=f"{after_the_third}echo '# tail' >> client/inbox.py; rm client/quoting.py",
            killed="echo new > client/new.py; chmod +x client/new.py; kill -9 $$",
        )
        + "[workspace]",
        providers='["bubblewrap"]',
    )
    done = sandbank.here("run", "--json")
    report = json.loads(done.stdout)
    assert [agent["status"] for agent in report["agents"]] == ["success", "success", "failure"]
    assert {"path": ".env", "reason": "secret"} in report["workspace"]["taken"]["left_out"]
    assert "build.log" in done.stderr and report["work"]["commands"]["apply"] in done.stderr
    assert (source / "inbox.py").read_text() == before

    for command in ("export", "apply"):
        client = follow(sandbank, report, command) / "client"
        assert (client / "inbox.py").read_text() == f"# head\n{before}# tail\n"
        assert (client / "new.py").stat().st_mode & 0o100
        assert not (client / "quoting.py").exists()
    follow(sandbank, report, "diff")


@pytest.mark.parametrize(("policy", "status"), [("keep-both", 0), ("fail", 1)])
def test_a_conflict_is_reported_and_loses_nothing(sandbank, team, policy, status):
    (sandbank.folder / "f").write_text("base\n")
    team(
        agents(
            a="sandbank-agent send b go; sandbank-agent recv --wait 30; echo a > f",
            b="sandbank-agent send a go; sandbank-agent recv --wait 30; echo b > f",
        )
        + f"workspace.on_conflict = '{policy}'"
    )
    done = sandbank.here("run", "--json")
    assert done.returncode == status, done.stderr
    report = json.loads(done.stdout)
    [(loser, conflict)] = [
        (agent, conflict)
        for agent in report["agents"]
        for conflict in report["workspace"]["agents"][agent["name"]]["conflicts"]
    ]
    assert (conflict["path"], conflict["resolution"]) == ("f", policy)
    assert "Conflicts:" in done.stderr
    copy = follow(sandbank, report, "export")
    other = copy / conflict["copy"] if conflict["copy"] else Path(loser["files"], "f")
    assert {(copy / "f").read_text(), other.read_text()} == {"a\n", "b\n"}


def test_ctrl_c_syncs_and_nothing_private_is_taken(sandbank, team):
    folder = sandbank.folder
    (folder / ".ssh").mkdir()
    (folder / ".ssh/key").write_text("made-up")
    sandbank.home = folder / "data"
    team(agents(a="echo half > f; sleep 600") + "[workspace]")
    with sandbank.start("run", "--json", env={"HOME": str(folder)}) as process:
        try:
            until(lambda: any(f.read_text() for f in folder.glob("data/runs/*/agents/a/files/f")))
            process.send_signal(signal.SIGINT)
            report = json.loads(process.communicate(timeout=30)[0])
        finally:
            process.kill()
    copy = follow(sandbank, report, "export")
    assert sorted(path.name for path in copy.iterdir()) == ["f", "team.toml"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("workspace.consistency = 'merge'", "'branch-merge'"),
        ("workspace.name = '../x'", "letters, digits"),
        ("workspace.memories = 51", "at most 50"),
        ("workspace.conflict_root = '..'", "plain relative path"),
        ("workspace.nmae = 'x'", "Did you mean 'name'"),
    ],
)
def test_a_mistake_in_the_table_has_its_line(sandbank, team, text, why):
    team(agents(a="true") + text)
    with pytest.raises(TeamFileError, match=f"team.toml:3: workspace.*{why}"):
        load_team(sandbank.folder / "team.toml")

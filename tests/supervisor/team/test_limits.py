"""A value or a file beyond a limit is refused at once, with the limit in the message."""

import os

import pytest

from sandbank_supervisor import AgentSpec, Session, SupervisorError
from sandbank_supervisor.specs.team import TeamFileError, load_team

AGENT = '[agents.a]\ncommand = "true"\n'


async def test_more_agents_at_once_than_a_relay_takes_are_refused(tmp_path):
    async with Session(["local"], max_agents=None, home=tmp_path) as session:
        with pytest.raises(SupervisorError, match="1200 agents at one time, and the limit is 1000"):
            await session.spawn_all([AgentSpec(name, "true", replicas=600) for name in "ab"])


@pytest.mark.parametrize(
    "text",
    [
        "context" + ".a" * 40_000 + " = 1",
        "[context" + ' . "a"' * 40_000 + "]",
        "context = { a" + ".'a'" * 40_000 + " = 1 }",
        "context.a = " + "[" * 300 + "]" * 300,
        "context.a = " + "{ a = " * 40_000,
    ],
    ids=["key", "heading", "inline-key", "lists", "tables"],
)
def test_a_team_file_that_nests_too_deeply_is_refused(tmp_path, text):
    (path := tmp_path / "team.toml").write_text(f"# A team\n{text}\n{AGENT}")
    with pytest.raises(TeamFileError, match=r"team\.toml:2: .* at most 32 levels"):
        load_team(path)


def test_a_team_file_with_too_many_values_is_refused(tmp_path):
    (path := tmp_path / "team.toml").write_text(f"context.a = [{'1,' * 100_000}]")
    with pytest.raises(TeamFileError, match="at most 100,000 keys and list items"):
        load_team(path)


def test_a_mistake_far_down_a_long_file_gets_its_own_line(tmp_path):
    jobs = "".join(f'[[jobs]]\ntitle = "{n}"\nmax_attempts = {999 - n}\n' for n in range(1000))
    (path := tmp_path / "team.toml").write_text(f"{jobs}{AGENT}#{'.' * 100_000}")
    with pytest.raises(TeamFileError, match=r"team\.toml:3000: jobs\[999\]\.max_attempts"):
        load_team(path)


def test_dots_and_brackets_in_texts_and_numbers_are_no_nesting(tmp_path):
    noise = "a.[{" * 100
    (path := tmp_path / "team.toml").write_text(
        f"[context] # {noise}\n"
        f'a = "\\"{noise}"\n'
        f"b = '{noise}\\'\n"
        f'c = """\n\\"""{noise}""""\n'
        f"d = '''\n'{noise}''''\n"
        f"e = [{'[0.5], ' * 100}]\n{AGENT}"
    )
    assert list(load_team(path).context) == list("abcde")


def test_a_pipe_is_refused_instead_of_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match=r"pipe: .*regular file"):
        Session(profiles=pipe)
    with pytest.raises(TeamFileError, match=r"pipe: .*regular file"):
        load_team(pipe)


def test_a_pipe_as_the_admin_token_counts_as_no_token(tmp_path, monkeypatch):
    monkeypatch.delenv("SANDBANK_ADMIN_TOKEN", raising=False)
    os.mkfifo(tmp_path / "admin-token")
    with pytest.raises(ValueError, match="needs its admin token"):
        Session(relay="http://127.0.0.1:1", home=tmp_path)

import pytest

from sandbank_supervisor import JobSpec
from sandbank_supervisor.specs.team import TeamFileError, load_team

AGENT = '\n[agents.a]\ncommand = "true"\n'


def job(title, *lines):
    return "\n".join(["[[jobs]]", f'title = "{title}"', *lines, ""])


def test_jobs_may_name_later_ones(tmp_path):
    first = job("b", 'after = ["a"]', "payload = { on = 2030-01-02 }", "max_attempts = 1")
    (path := tmp_path / "team.toml").write_text(first + job("a") + AGENT)
    assert load_team(path).jobs == [
        JobSpec("b", {"on": "2030-01-02"}, after=["a"], max_attempts=1),
        JobSpec("a"),
    ]


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        (
            job("build") + job("test", "after = [", '"build",', '"Biuld"]'),
            "7: jobs[1].after[1]: no job has the title 'Biuld'. Did you mean 'build'?",
        ),
        (
            job("a", 'after = ["c"]') + job("b", 'after = ["a"]') + job("c", 'after = ["b"]'),
            "3: jobs[0].after[0]: these jobs form a circle, so none of them could start: "
            "'a' after 'c' after 'b' after 'a'",
        ),
        (job("a") + job("a"), "4: jobs[1].title: the title 'a' is taken"),
        (job("a") + "[[jobs]]\npayload = 1", "3: jobs[1].title: this key is required"),
        (job(""), "2: jobs[0].title: a title has 1 to 500 characters"),
        (job("a", "max_attempts = 0"), "3: jobs[0].max_attempts: must be at least 1, not 0"),
        (job("a", "maxAttempts = 1"), "3: jobs[0].maxAttempts: unknown key. Did you mean 'max_at"),
        (job("a", "payload = nan"), "3: jobs[0].payload: this is sent as JSON"),
        ('[jobs]\ntitle = "a"', "1: jobs: each job is a table of its own, headed [[jobs]]"),
        ('on_deadlock = "stop"', "1: on_deadlock: should be 'warn' or 'fail'"),
        ('[agents.b]\ncommand = "x"\nmax_messages = -1', "3: agents.b.max_messages: must be at"),
    ],
)
def test_a_mistake_has_its_place(tmp_path, text, mistake):
    (path := tmp_path / "team.toml").write_text(text + AGENT)
    with pytest.raises(TeamFileError) as caught:
        load_team(path)
    (line,) = str(caught.value).splitlines()
    assert line.startswith(f"{path}:{mistake}")

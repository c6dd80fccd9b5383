import pytest

from sandbank_relay.node.committer import Committer
from support.command import Sandbank


@pytest.fixture
def sandbank(tmp_path):
    return Sandbank(tmp_path)


@pytest.fixture
def team(sandbank):
    """Writes team.toml."""

    def write(text, providers='["local"]'):
        path = sandbank.folder / "team.toml"
        path.write_text(f"providers = {providers}\n{text}", encoding="utf-8")

    return write


@pytest.fixture
def live_run(sandbank, team):
    """A `sandbank run --json` whose agent `quick` has ended, and whose `slow` never will."""
    team("""
        agents.quick.command = "echo finished"
        agents.slow.command = "sleep 600"
    """)
    with sandbank.killed_afterwards("--json", "team.toml") as process:
        awaited = {"quick: success", "slow: running"}
        while awaited:
            line = process.stderr.readline()
            assert line, "the run ended too early"
            awaited = {text for text in awaited if text not in line}
        yield process


@pytest.fixture
def count_silence():
    """A relay in this process counts nobody as lost until you call this fixture's value.

    Until then it believes that it has just had an outage. So a supervisor with a short
    `LOST_AFTER` can be slow without losing its agents.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Committer, "ms_since_outage", 0)
        yield patch.undo

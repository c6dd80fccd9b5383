import pytest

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
    with sandbank.start("run", "--json", "team.toml") as process:
        awaited = {"quick: success", "slow: running"}
        try:
            while awaited:
                line = process.stderr.readline()
                assert line, "the run ended too early"
                awaited = {text for text in awaited if text not in line}
            yield process
        finally:
            process.kill()

"""A runner needs a sandbox and a `Host`, and no session or relay."""

from contextlib import closing

from sandbank_supervisor import AgentSpec
from sandbank_supervisor.agents.command import CommandRunner
from sandbank_supervisor.agents.runner import RunnerConfig
from sandbank_supervisor.log import Log
from sandbank_supervisor.redaction import Redactor
from sandbank_supervisor.sandboxes import choose


async def test_a_command_answers_its_prompt_without_a_session(tmp_path):
    sandbox = await (await choose(["local"], home=tmp_path)).provider.create()
    with closing(Log(tmp_path / "output.log", Redactor())) as log:
        config = RunnerConfig(
            name="a",
            parent=None,
            spec=AgentSpec("a", 'tr a-z A-Z; echo "$NOTE" >&2; exit 3', prompt="hello\n"),
            tools=(),
            subagent_types={},
            folder=tmp_path,
            log=log,
        )
        runner = CommandRunner(config, host=None)
        try:
            outcome = await runner.run(sandbox, {"NOTE": "a complaint"})
        finally:
            await sandbox.destroy()
    assert runner.output() == "HELLO"
    assert outcome.status == "failure"
    assert outcome.summary.startswith("ended with exit status 3\n")
    assert "a complaint" in outcome.summary

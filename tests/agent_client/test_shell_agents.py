"""Shell scripts that use `sandbank-agent`, in a real run or after joining a session."""

import json
import re
import subprocess
from pathlib import Path

from support.command import ROOT, Sandbank, environment

TEAM = """
providers = ["local"]

[agents.reader]
restarts = 2
command = '''
if [ ! -e crashed ]; then
  sandbank-agent send reader note handled && sandbank-agent recv
  sandbank-agent send reader note interrupted && mail=$(sandbank-agent recv)
  touch crashed; kill -9 $$
fi
sandbank-agent recv > mail.json
'''

[agents.tester]
command = '''
sandbank-agent job add tests --max-attempts 1
sandbank-agent job run -- sh -c 'echo collected; seq 5000; echo 1 failed; exit 1'
'''
"""


def test_a_crash_loses_no_mail_and_a_failed_job_no_report(tmp_path):
    sandbank = Sandbank(tmp_path)
    (sandbank.folder / "team.toml").write_text(TEAM)
    report = json.loads(sandbank("run", "team.toml", "--json").stdout)
    reader, tester = report["agents"]

    mail = json.loads(Path(reader["files"], "mail.json").read_text())
    assert [(m["payload"], m["attempt"]) for m in mail] == [("interrupted", 2)]

    assert "collected\n1\n2\n" in Path(tester["log"]).read_text()
    error = report["jobs"][0]["result"]["error"]
    assert error.startswith("sh ended with status 1") and error.endswith("5000\n1 failed")


def test_the_manuals_joined_script_gets_its_mail_again_after_a_crash(
    sandbank, sandbank_relay, tmp_path
):
    manual = (ROOT / "docs/reference/bring-your-agent.md").read_text()
    script = re.search(r"```sh\n(eval .*?)```", manual, re.S)[1]
    join, recv, _ = script.replace(
        "SESSION", f"{sandbank.session_id} --relay {sandbank.url}"
    ).splitlines()
    env = environment(tmp_path, SANDBANK_ADMIN_TOKEN=sandbank_relay.admin_token)

    def mail_of(*lines):
        done = subprocess.run(["sh", "-c", "\n".join(lines)], env=env, stdout=subprocess.PIPE)
        return [(message["type"], message["attempt"]) for message in json.loads(done.stdout)]

    send = "sandbank-agent send worker job >/dev/null"
    assert mail_of(join, send, recv, "kill -9 $$") == [("job", 1)]
    assert mail_of(join, recv) == [("job", 2)]

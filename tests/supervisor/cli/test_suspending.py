"""A run is suspended for longer than its agents' leases and retries last, and carries on."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from support.command import finish
from support.relay import until

# The pause outlasts the lease, and also several attempts that each time out after a second.
PAUSE = 4
WORKER = """
import pathlib, time
from sandbank_agent import Client

with Client(lease=2, retry_for=0.5) as agent:
    for job in agent.jobs():
        with agent.lock("src") as lock:
            pathlib.Path("started").touch()
            while not pathlib.Path("resumed").exists():
                agent.context.set("progress", time.time())
                assert not (lock.lost or job.lost)
                time.sleep(0.05)
        job.finish(job.attempt)
"""
TEAM = f"""
[[jobs]]
title = "one"
[agents.worker]
command = {json.dumps(shlex.join([sys.executable, "-c", WORKER]))}
[agents.shell]
command = '''sandbank-agent lock docs --lease 2 --retry-for 0.5 -- \
    sh -c "touch started; until [ -e resumed ]; do sleep 0.05; done"'''
"""


def with_descendants(pid):
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    parents = dict(map(int, line.split()) for line in table.splitlines())
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


def signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.mark.parametrize("suspended", ["the supervisor", "everything"])
def test_a_suspended_run_keeps_its_locks_and_claims(sandbank, team, suspended):
    def started():
        assert run.poll() is None, finish(run)
        files = list(sandbank.home.glob("runs/*/agents/*/files/started"))
        return len(files) == 2 and files

    team(TEAM)
    with sandbank.start("run", "--json") as run:
        pids = [run.pid]
        try:
            files = until(started, 30)
            if suspended == "everything":
                pids = with_descendants(run.pid)
            signal_all(pids, signal.SIGSTOP)
            time.sleep(PAUSE)
            signal_all(pids[::-1], signal.SIGCONT)
            for file in files:
                file.with_name("resumed").touch()
            done = finish(run, 30)
        finally:
            run.kill()
    assert done.returncode == 0, done.stdout + done.stderr
    assert [job["result"] for job in json.loads(done.stdout)["jobs"]] == [1]

"""A run is suspended for longer than its agents' leases and retries last, and carries on."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

from support.command import Sandbank, finish

LEASE = 10
"""Long enough that a busy machine cannot keep a worker from renewing it."""
PAUSE = LEASE + 1
"""This also outlasts several attempts at a call, which each time out after a second."""
WORKER = f"""
import pathlib, time
from sandbank_agent import Client

with Client(lease={LEASE}, retry_for=0.5) as agent:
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
providers = ["local"]
[[jobs]]
title = "one"
[agents.worker]
command = {json.dumps(shlex.join([sys.executable, "-c", WORKER]))}
[agents.shell]
command = '''sandbank-agent lock docs --lease {LEASE} --retry-for 0.5 -- \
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


def test_a_suspended_run_keeps_its_locks_and_claims(tmp_path_factory):
    """In the first run only the supervisor is suspended, and in the second run every process."""
    users = [Sandbank(tmp_path_factory.mktemp("suspended")) for _ in range(2)]
    for user in users:
        (user.folder / "team.toml").write_text(TEAM)
    with ExitStack() as stack:
        first, second = runs = [stack.enter_context(u.killed_afterwards("--json")) for u in users]
        files = [u.written(f"{name}/files/started") for u in users for name in ("worker", "shell")]
        pids = [first.pid, *with_descendants(second.pid)]
        try:
            signal_all(pids, signal.SIGSTOP)
            time.sleep(PAUSE)
        finally:
            signal_all(pids[::-1], signal.SIGCONT)
        for file in files:
            file.with_name("resumed").touch()
        for done in map(finish, runs):
            assert done.returncode == 0, done.stdout + done.stderr
            assert [job["result"] for job in json.loads(done.stdout)["jobs"]] == [1]

"""The shell that destroys a dead supervisor's sandboxes, and the thread that replaces it."""

import subprocess
import sys
import time

from sandbank_supervisor.sandboxes import reaper
from support.relay import until

FORKING = """
import os, sys
from pathlib import Path
from sandbank_supervisor.sandboxes import reaper

home = Path(sys.argv[1])
reaper.WAIT_THEN_RUN = 'while read -r line; do ids=$line; done; echo $ids >> "$5/destroyed"'
reaper.destroy_at_exit("local", home, "parent")
if os.fork() == 0:
    reaper.destroy_at_exit("local", home, "child")
    print("ready", flush=True)
    sys.stdin.read()
"""


def test_a_forked_process_has_a_reaper_of_its_own(tmp_path):
    (destroyed := tmp_path / "destroyed").touch()
    command = [sys.executable, "-c", FORKING, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"ready\n"
        assert until(destroyed.read_text) == "parent\n"
    until(lambda: destroyed.read_text() == "parent\nchild\n")


def test_a_shell_that_always_dies_at_once_causes_no_busy_loop(tmp_path, monkeypatch):
    started, start_shell = [], reaper._Reaper._start_shell

    def start_and_note(self):
        if str(tmp_path) in self._argv:
            started.append(time.monotonic())
        return start_shell(self)

    monkeypatch.setattr(reaper, "WAIT_THEN_RUN", "exit 1")
    monkeypatch.setattr(reaper._Reaper, "_start_shell", start_and_note)
    reaper.destroy_at_exit("local", tmp_path, "made-up-id")
    try:
        until(lambda: len(started) >= 3)
    finally:
        reaper.forget("made-up-id")
    assert started[2] - started[1] >= reaper.RESTART_PAUSE

"""The `sandbank` command, run as a user runs it."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from .relay import SANDBANK, clean_environment

ROOT = Path(__file__).parents[2]


def environment(home, **extra):
    """Our commands come first on PATH, and their data goes under `home`."""
    path = os.pathsep.join([os.path.dirname(SANDBANK), os.environ["PATH"]])
    return clean_environment(**{"SANDBANK_HOME": str(home), "PATH": path, **extra})


class Sandbank:
    """Runs `sandbank` in `folder`, with a data folder of its own."""

    def __init__(self, scratch):
        self.folder, self.home = scratch / "project", scratch / "home"
        self.folder.mkdir()

    def start(self, *arguments, env=None, **options):
        return subprocess.Popen(
            [SANDBANK, *map(str, arguments)],
            cwd=self.folder,
            env=environment(self.home, **env or {}),
            encoding="utf-8",
            **{
                "stdin": subprocess.DEVNULL,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
                **options,
            },
        )

    def __call__(self, *arguments, env=None):
        return finish(self.start(*arguments, env=env))

    def here(self, *arguments, env=None):
        """As a call, but in this process, which saves a start. Not from within an event loop."""
        from typer.testing import CliRunner

        from sandbank_supervisor.cli import app

        variables = dict.fromkeys(os.environ) | environment(self.home, **env or {})
        with contextlib.chdir(self.folder), contextlib.ExitStack() as undo:
            for number in (signal.SIGTERM, signal.SIGHUP):
                undo.callback(signal.signal, number, signal.getsignal(number))
            done = CliRunner().invoke(
                app, [*map(str, arguments)], env=variables, catch_exceptions=False
            )
        return subprocess.CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)


def finish(process, timeout=90):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

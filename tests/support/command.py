"""The `sandbank` command, run as a user runs it."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from .relay import SANDBANK, clean_environment, until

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

    def start(self, *arguments, env=None, first=None, **options):
        """`first` is Python code that the process runs before the command."""
        main = "from sandbank_supervisor.cli import main; main()"
        program = [sys.executable, "-P", "-c", f"{first}\n{main}"] if first else [SANDBANK]
        return subprocess.Popen(
            [*program, *map(str, arguments)],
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

    @contextlib.contextmanager
    def killed_afterwards(self, *arguments, **options):
        """Starts `sandbank run`. Leaving the block kills it, and waits until no run is live."""
        from sandbank_supervisor.runs import list_runs

        with self.start("run", *arguments, **options) as process:
            try:
                yield process
            finally:
                process.kill()
        # A child that was just being started holds the run's lock until it executes its program.
        until(lambda: not any(run.live for run in list_runs(self.home)))

    def written(self, pattern):
        """Waits for a file in an agent's folder, such as `lead/files/started`."""
        return until(lambda: next(self.home.glob(f"runs/*/agents/{pattern}"), None), 60)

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

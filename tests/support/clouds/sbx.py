"""A program `sbx` that follows Docker's reference (data/sbx_cli in github.com/docker/docs)."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

PROGRAM = r"""#!/bin/sh
cd "${0%/*}/machines" || exit 1
stop() {
  while pids=$(grep -lsxzF "STAND_IN_MACHINE=$1" /proc/[0-9]*/environ | cut -d/ -f3); [ "$pids" ]
  do kill -9 $pids 2>/dev/null; done
  true
}
verb=$1; shift
case $verb in
ls) [ "$1" = --quiet ] && exec ls;;
create)
  name=${1#--name=}; shift
  mkdir "$name" && printf '%s\n' "$@" >"$name/.flags" || exit 1
  [ ! -e ../doomed ] || { rm ../doomed; echo "the image cannot be pulled" >&2; exit 1; };;
exec)
  if [ "$1" = --interactive ]; then shift; else exec </dev/null; fi
  name=$1; shift
  cd "$name" || exit 1
  echo $$ >>.sessions
  agent=; grep -qx claude .flags && agent=$(cat ../../claude)
  exec env -i PATH=/usr/bin:/bin HOME="$PWD" STAND_IN_MACHINE="$name" $agent "$@";;
stop) stop "$1";;
rm) [ "$1" = --force ] && mv "$2" ../removed && stop "$2";;
*) exit 2;;
esac
"""


class Sbx:
    def __init__(self):
        folder = Path(tempfile.mkdtemp(prefix="sbx-")).resolve()
        self.program, self.folder = folder / "sbx", folder / "machines"
        self.program.write_text(PROGRAM)
        self.program.chmod(0o755)
        self.folder.mkdir()
        (folder / "removed").mkdir()  # A move cannot fail over a file that is still being made.
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}"}

    @property
    def machines(self):
        return os.listdir(self.folder)

    def give_claude(self, **variables):
        """What the agent `claude` adds to its sandboxes: Claude Code on PATH, and a login."""
        words = (f"{name}={value}" for name, value in variables.items())
        self.program.with_name("claude").write_text(" ".join(words))

    def has_session(self, name):
        pids = (self.folder / name / ".sessions").read_text().split()
        return any(os.path.exists(f"/proc/{pid}/cwd") for pid in pids)

    def stay_idle(self, seconds):
        """Act as if no command came for so long. A sandbox without a session stops."""
        for name in self.machines:
            if seconds > 30 and not self.has_session(name):
                subprocess.run([self.program, "stop", name], check=True)

    def doom_next_create(self):
        self.program.with_name("doomed").touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in self.machines:
            subprocess.run([self.program, "rm", "--force", name], check=True)
        shutil.rmtree(self.program.parent, ignore_errors=True)

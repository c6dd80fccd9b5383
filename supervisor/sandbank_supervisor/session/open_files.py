"""Room for a large team within the process's limit on open files."""

import contextlib
import resource

from sandbank_relay.limits import AGENTS

OPEN_FILES = 16 * AGENTS
"""An agent costs about ten, and systems start programs with 256 or 1,024."""


def allow_open_files() -> None:
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if most == resource.RLIM_INFINITY else min(OPEN_FILES, most)
    if 0 <= allowed < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))

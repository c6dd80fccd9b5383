"""Claude Code as an agent. `rules`, `access` and `run` load without the extra `claude`."""

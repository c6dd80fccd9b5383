"""Claude Code as an agent. `access` loads without the extra `claude`."""

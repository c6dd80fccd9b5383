"""Claude Code as an agent's work. `access` loads without the extra `claude`."""

"""The model loop as an agent's work. `check` loads without the extra `agents`."""

"""The model loop as an agent's work. `names` and `check` load without the extra `agents`."""

"""The runner for model agents. Only its module `check` loads without the extra `agents`."""

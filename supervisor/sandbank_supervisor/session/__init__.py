"""`Session` and its parts: what the user does and hears as the orchestrator."""

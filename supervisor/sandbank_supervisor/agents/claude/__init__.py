"""Claude Code as an agent.

- `runner` starts and prompts Claude Code over `transport`.
- `access` finds the program, and its key or login. It loads without the extra `claude`.
- `tools` decides on its tool calls, and serves Task.
- `observer` turns its output into activities and charges.
- `saved_session` keeps its own record of its session, for a resumed run.
"""

"""Any agent that speaks the Agent Client Protocol, such as Codex, Gemini CLI or OpenCode.

- `runner` sets the agent up and starts it, and `conversation` prompts it until it is done.
- `presets` says how each known agent is started, and `program` finds it on this machine.
- `client` follows what the agent reports, and answers its requests for permission.
- `tools` serves the relay tools and Task over MCP, and `mail` hands over its mail.
- `saved_session` keeps the agent's own record of its session, for a resumed run.

`presets` and `program` load without the extra `acp`.
"""

"""The commands that show a session and intervene in it. See docs/reference/watching.md."""

"""The commands that look into a session and steer it. See docs/reference/watching.md."""

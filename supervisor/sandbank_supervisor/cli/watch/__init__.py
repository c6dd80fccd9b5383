"""The commands that look into a session, and intervene in it. docs/watching.md describes them."""

"""Copying files into a sandbox, reading them back, and merging the edits."""

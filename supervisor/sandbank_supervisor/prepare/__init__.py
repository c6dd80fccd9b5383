"""Dependencies that are installed once, and then given to every working folder.

installation   puts them into one working folder, with what its parent installed
cache          keeps what `[prepare]` made between runs
copying        copies installed files on this machine
relocate       runs in a sandbox, and corrects the absolute paths in them

`session/prepare.py` runs the command.
"""

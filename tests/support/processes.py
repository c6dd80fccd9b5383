"""Finding the process that a test means to kill."""

import os
from contextlib import suppress
from pathlib import Path


def reader_of(pipe):
    """The other process that has this test's named pipe open."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(FileNotFoundError):  # The process has just closed that file.
                    if descriptor.readlink() == pipe and int(process.name) != os.getpid():
                        return int(process.name)
    return None


def marked(mark):
    """The processes with this text among their variables."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (process / "environ").read_bytes():
                found.append(process.name)
    return found

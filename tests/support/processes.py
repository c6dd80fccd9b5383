"""Finding the process that a test means to kill."""

from contextlib import suppress
from pathlib import Path
from stat import S_IWUSR


def reader_of(pipe):
    """The process that has this test's named pipe open for reading only.

    The test has it open for writing too, and so has any child that the test is just starting.
    """
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(FileNotFoundError):  # The process has just closed that file.
                    if not descriptor.lstat().st_mode & S_IWUSR and descriptor.readlink() == pipe:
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

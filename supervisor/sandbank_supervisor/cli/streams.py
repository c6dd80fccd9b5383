"""Sets up the standard streams so that a closed or full stream cannot stop a run."""

import io
import os
import sys
from contextlib import suppress
from typing import Any


class _LossyFile(io.FileIO):
    """Drops what it cannot write, as when the pipe's reader has gone or the disk is full."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            return os.write(self.fileno(), data)
        return len(data)


def prepare_streams() -> None:
    # If a standard stream is closed, the next file or socket that is opened gets its number, and
    # would receive our output. So closed streams are replaced with the null device.
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
        stream = open(number, "w" if number else "r", closefd=False)  # noqa: SIM115
        setattr(sys, ("stdin", "stdout", "stderr")[number], stream)
    os.close(number)
    # A character that the terminal's encoding lacks is shown as an escape.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    buffer = io.BufferedWriter(_LossyFile(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(
        buffer, sys.stderr.encoding, "backslashreplace", line_buffering=True
    )


def discard_output() -> None:
    """Call this after a write has failed, or Python tries the write again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""The standard streams, set up so that trouble with one costs neither a run nor its results."""

import io
import os
import sys
from contextlib import suppress
from typing import Any


class _Forgiving(io.FileIO):
    """Drops what it cannot write, as when the pipe's reader has gone or the disk is full."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            return os.write(self.fileno(), data)
        return len(data)


def prepare_streams() -> None:
    # A closed one's number would go to the next file or socket, and with it our output.
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
        stream = open(number, "w" if number else "r", closefd=False)  # noqa: SIM115
        setattr(sys, ("stdin", "stdout", "stderr")[number], stream)
    os.close(number)
    # A character that the terminal's encoding lacks is shown as an escape.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    buffer = io.BufferedWriter(_Forgiving(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(
        buffer, sys.stderr.encoding, "backslashreplace", line_buffering=True
    )


def discard_output() -> None:
    """After a failed write, which Python would try again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""A sandbox's name says who made it, since some services have no labels."""

import hashlib
import os
import re
import socket
from pathlib import Path
from secrets import token_hex

PREFIX = "sandbank-"


def new_name(home: Path) -> str:
    """At most 33 lowercase letters, digits and dashes."""
    return f"{_maker(home)}-{os.getpid():x}-{token_hex(4)}"


def is_orphan(name: str, home: Path) -> bool:
    """Whether a process with this machine and data folder made it, and has ended."""
    if not (ours := re.fullmatch(rf"{_maker(home)}-([0-9a-f]{{1,7}})-[0-9a-f]+", name)):
        return False
    try:
        os.kill(int(ours[1], 16), 0)
    except (ProcessLookupError, PermissionError):  # Another user's process has its id by now.
        return True
    return False


def _maker(home: Path) -> str:
    return PREFIX + hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{home}")).hexdigest()[:8]

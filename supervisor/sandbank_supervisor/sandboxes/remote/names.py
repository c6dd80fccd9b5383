"""A sandbox's name says who made it, since some services have no labels.

A maker holds a lock while it lives. Its process id alone could be another program's by now.
"""

import atexit
import fcntl
import functools
import hashlib
import os
import re
import socket
from pathlib import Path
from secrets import token_hex

PREFIX = "sandbank-"


def new_name(home: Path) -> str:
    """At most 33 lowercase letters, digits and dashes."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    _hold(_lock_of(home, f"{os.getpid():x}"))
    return f"{_maker(home)}-{os.getpid():x}-{token_hex(4)}"


def is_orphan(name: str, home: Path) -> bool:
    """Whether a process with this machine and data folder made it, and has ended."""
    if not (ours := re.fullmatch(rf"{_maker(home)}-([0-9a-f]{{1,7}})-[0-9a-f]+", name)):
        return False
    try:
        with open(_lock_of(home, ours[1]), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True


@functools.cache
def _hold(lock: Path) -> None:
    lock.parent.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(lock, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_SH)
    atexit.register(_let_go, lock, os.getpid())


def _let_go(lock: Path, maker: int) -> None:
    if os.getpid() == maker:  # A forked child inherits the handler.
        lock.unlink(missing_ok=True)


def _lock_of(home: Path, process: str) -> Path:
    return home / "sandboxes" / "makers" / process


def _maker(home: Path) -> str:
    return PREFIX + hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{home}")).hexdigest()[:8]

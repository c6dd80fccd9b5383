"""Which of a service's sandboxes are ours, and whether the process that made one still runs.

A sandbox's name says who made it, since some services have no labels. That process holds a lock
while it lives, because its process id alone could be another program's by now. For services that
keep no names either, a `Ledger` in the data folder lists the sandboxes.
"""

import atexit
import fcntl
import functools
import hashlib
import json
import os
import re
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from urllib.parse import quote

from ...disk import too_new, write_durably
from ..errors import ProviderError
from ..sandbox import State

FORMAT = 1
PREFIX = "sandbank-"


@dataclass(frozen=True)
class Record:
    """What the service says of a sandbox. `name` is the one that `_make` was given."""

    id: str
    name: str
    state: State
    created: float


def new_name(home: Path) -> str:
    """At most 33 lowercase letters, digits and dashes."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    _hold_lock(_lock_of(home, f"{os.getpid():x}"))
    return f"{_maker(home)}-{os.getpid():x}-{token_hex(4)}"


def is_orphan(name: str, home: Path) -> bool:
    """Whether the sandbox came from this machine and data folder, and its owner has ended."""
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
def _hold_lock(lock: Path) -> None:
    lock.parent.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(lock, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_SH)
    atexit.register(_remove_lock, lock, os.getpid())


def _remove_lock(lock: Path, maker: int) -> None:
    if os.getpid() == maker:  # A forked child inherits the handler.
        lock.unlink(missing_ok=True)


def _lock_of(home: Path, process: str) -> Path:
    return home / "sandboxes" / "makers" / process


def _maker(home: Path) -> str:
    return PREFIX + hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{home}")).hexdigest()[:8]


class Ledger:
    """Records sandboxes in the data folder. Each has its own file, so processes need no lock."""

    def __init__(self, home: Path, provider: str, address: str) -> None:
        service = hashlib.sha256(address.encode()).hexdigest()[:12]
        self._folder = home / "remote" / f"{provider}-{service}"

    def add(self, sandbox_id: str, name: str) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        note = {"format": FORMAT, "id": sandbox_id, "name": name, "created": time.time()}
        write_durably(self._path(sandbox_id), json.dumps(note))

    def drop(self, sandbox_id: str) -> None:
        self._path(sandbox_id).unlink(missing_ok=True)

    def __contains__(self, sandbox_id: str) -> bool:
        return self._path(sandbox_id).exists()

    def records(self) -> list[Record]:
        records = []
        for path in self._folder.glob("*.json"):
            try:
                note = json.loads(path.read_bytes())
                if why := too_new(path, note["format"], FORMAT):
                    raise ProviderError(why)
                records.append(Record(note["id"], note["name"], "running", note["created"]))
            except FileNotFoundError:
                continue  # Its sandbox was destroyed just now.
            except (ValueError, LookupError, TypeError):
                raise ProviderError(f"{path} is damaged: delete it") from None
        return records

    def _path(self, sandbox_id: str) -> Path:
        return self._folder / f"{quote(sandbox_id, safe='')}.json"

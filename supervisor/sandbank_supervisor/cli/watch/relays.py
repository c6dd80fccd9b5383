"""The addresses of this user's `sandbank serve` processes, in one file each under `relays/`.

A file counts only while its relay holds a lock on it. So a token is never sent to a port that
another program may have taken over.
"""

import fcntl
import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ...disk import is_locked

FORMAT = 1


class LocalRelay(NamedTuple):
    url: str
    has_local_token: bool
    """Whether its admin token is the one in the data folder."""


@contextmanager
def note_relay(home: Path, url: str, has_local_token: bool) -> Iterator[None]:
    """Records a relay's address. If `home` is read-only, commands need `--relay` to find it."""
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    path = home / "relays" / f"{secrets.token_hex(8)}.json"
    with ExitStack() as stack:
        with suppress(OSError):
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            for other in path.parent.glob("*.json"):
                if not is_locked(other):
                    other.unlink(missing_ok=True)
            draft = path.with_suffix(".draft")
            file = stack.enter_context(draft.open("w"))
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump({"format": FORMAT, "url": url, "hasLocalToken": has_local_token}, file)
            file.flush()
            draft.replace(path)
            stack.callback(path.unlink, missing_ok=True)
        yield


def local_relays(home: Path) -> list[LocalRelay]:
    """Lists the relays that are running, except those that recorded a newer format."""
    relays = []
    for path in home.glob("relays/*.json"):
        with suppress(OSError, ValueError, KeyError):
            note = json.loads(path.read_bytes())
            if is_locked(path) and note["format"] <= FORMAT:
                relays.append(LocalRelay(note["url"], note["hasLocalToken"]))
    return sorted(relays)

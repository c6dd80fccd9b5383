"""`sandbank-agent lock`.

The relay treats all processes of an agent as one holder. To exclude each other, the processes of
an agent on one machine also lock a local file.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import tempfile
import time

from ..locks import overlap
from ..waiting import Deadline
from ..wire import lock_key
from .program import Program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..client import AsyncClient

_ENCLOSING = "SANDBANK_LOCKS"  # Lists the locks of the `lock` commands around this one.


async def run_locked(agent: AsyncClient, path: str, timeout: float | None, words: list[str]) -> int:
    who, key, deadline = f"{agent.session_id} {agent.name}", lock_key(path), Deadline(timeout)
    enclosing = json.loads(os.environ.get(_ENCLOSING) or "[]")
    within = [held for holder, held in enclosing if holder == who and overlap(held, key)]
    variables = {_ENCLOSING: json.dumps([*enclosing, [who, key]])}
    name = os.path.join(tempfile.gettempdir(), f"sandbank-locks-{os.getuid()}")
    with open(os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:
        for step in [key[: end + 1] for end, character in enumerate(key) if character == "/"]:
            while not _take(file.fileno(), [who, within, step], exclusive=step == key):
                if deadline.passed():
                    raise TimeoutError(f"another command of this agent holds {path!r}")
                time.sleep(0.02)
        if key in within:  # The enclosing command renews and releases the lock.
            return Program(words, **variables).run(lambda: False)
        async with agent.lock(path, timeout=deadline.left()) as held:
            program = Program(words, SANDBANK_FENCE=str(held.fence), **variables)
            return program.run(lambda: held.lost)


def _take(file: int, what: object, exclusive: bool) -> bool:
    """Locks the byte that stands for `what`, until the file is closed or the process dies."""
    byte = int(hashlib.sha256(json.dumps(what).encode()).hexdigest()[:15], 16)
    try:
        fcntl.lockf(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True

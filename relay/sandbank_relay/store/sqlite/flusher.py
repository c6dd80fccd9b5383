"""Flushing SQLite's write-ahead log to the disk, on a thread of its own.

With `synchronous = normal`, SQLite flushes its log only at a checkpoint. A power cut could then
lose all changes since the last checkpoint, and each checkpoint would stop the event loop while
the whole log is written. Flushing in the background keeps both of these small.

The checkpoints themselves stay on the event loop. Before SQLite 3.51.3, a checkpoint on a second
connection can corrupt the database if it races with a write.
"""

import logging
import threading
from pathlib import Path

from ...home import flush

logger = logging.getLogger(__name__)

_GATHER_SECONDS = 0.05
_RETRY_SECONDS = 0.5


class Flusher:
    """Flushes the log shortly after each write. Writes that come close together share a flush."""

    def __init__(self, database: Path) -> None:
        self._log = database.with_name(database.name + "-wal")
        self._written, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="sandbank-flusher", daemon=True)
        self._thread.start()

    def note_write(self) -> None:
        if not self._written.is_set():
            self._written.set()

    def close(self) -> None:
        self._closed.set()
        self._written.set()
        self._thread.join()

    def _run(self) -> None:
        is_failing = False
        while not self._closed.is_set():
            self._written.wait()
            self._closed.wait(_RETRY_SECONDS if is_failing else _GATHER_SECONDS)
            self._written.clear()
            try:
                flush(self._log)
            except OSError as error:
                if not is_failing:
                    logger.warning(
                        "Cannot flush %s: %s. Until that works again, a power cut could lose "
                        "recent changes.",
                        self._log,
                        error.strerror,
                    )
                is_failing = True
                self._written.set()
            else:
                is_failing = False

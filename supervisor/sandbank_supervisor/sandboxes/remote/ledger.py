"""Notes in the data folder, for services that cannot say which sandboxes are ours."""

import hashlib
import json
import time
from pathlib import Path
from urllib.parse import quote

from ...disk import too_new, write_durably
from ..errors import ProviderError
from .base import Record

FORMAT = 1


class Ledger:
    """One file for each sandbox, so that processes need no lock."""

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

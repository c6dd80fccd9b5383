"""What `sandbank run` printed at its end, kept in the run's folder for `sandbank attach`."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..disk import write_durably
from .terminal import complain

_FILE = "report.json"


@dataclass(frozen=True)
class StoredReport:
    status: int
    summary: list[str]
    results: str
    """The text of `--json`."""
    pid: int = field(default_factory=os.getpid)
    """The supervisor that wrote it. A resumed run has had several."""

    def save(self, run_folder: Path) -> None:
        try:
            write_durably(run_folder / _FILE, json.dumps(asdict(self)))
        except OSError as error:
            complain(f"The summary was not stored in the run's folder: {error}")

    @classmethod
    def load(cls, run_folder: Path, pid: object) -> "StoredReport | None":
        try:
            report = cls(**json.loads((run_folder / _FILE).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return report if report.pid == pid else None

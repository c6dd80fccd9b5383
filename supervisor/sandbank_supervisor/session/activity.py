"""What an agent did, as the session's listeners get it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Activity:
    """An `activity` event: a tool call, a decision, usage, or whatever an agent emits itself."""

    agent: str
    type: str
    data: Any
    timestamp: str

"""What a run's own relay may show of the run, beyond what is in its store."""

from typing import Literal, Protocol

Part = Literal["log", "conversation", "diff"]


class RunFolder(Protocol):
    """A supervisor gives this to the relay that it embeds. A shared relay never has one."""

    @property
    def is_over(self) -> bool:
        """True if the store is a copy from a run that has ended, so nothing in it moves on."""

    def read(self, agent: str, part: Part) -> object:
        """That part of an agent's record, as a bounded JSON value, or None if it has none.

        The relay calls this on a worker thread, and stores nothing of the result.
        """

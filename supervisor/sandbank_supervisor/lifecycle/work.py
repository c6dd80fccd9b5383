"""What an agent does between its start and its result. `Lifecycle` sees to everything else."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from .log import MAX_TAIL

if TYPE_CHECKING:
    from .assignment import Assignment

RESUMED = "You were stopped, and have been started again with a new shell. Go on with your work."


class Verdict(NamedTuple):
    """The result that an agent gets unless it has given itself one."""

    status: str
    summary: str


class Work(ABC):
    def __init__(self, assignment: "Assignment") -> None:
        self.assignment = assignment

    @abstractmethod
    async def run(self, token: str) -> Verdict:
        """Work as the agent that `token` stands for. However this ends, no process is left."""

    @abstractmethod
    def output(self) -> str:
        """All that it has to show so far: the result of a Task, or the part that there is."""

    def failure(self, cause: str) -> Verdict:
        output = self.output()
        tail = output if len(output) <= MAX_TAIL else f"…{output[-MAX_TAIL:]}"
        return Verdict("failure", f"{cause}\n{tail}".rstrip())

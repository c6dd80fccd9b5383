"""What an agent does between its start and its result. `Lifecycle` sees to everything else."""

import asyncio
from abc import ABC, abstractmethod
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

from .log import MAX_TAIL
from .spec import AgentSpec

if TYPE_CHECKING:
    from .assignment import Assignment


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


async def work_class(spec: AgentSpec) -> type[Work]:
    if spec.runner:
        module = await asyncio.to_thread(import_module, "..agents.claude.work", __package__)
        return cast("type[Work]", module.ClaudeWork)
    if spec.model is None:
        return cast("type[Work]", import_module(".command", __package__).Command)
    # The model's libraries take seconds to load.
    module = await asyncio.to_thread(import_module, "..agents.model.work", __package__)
    return cast("type[Work]", module.ModelWork)

"""Offers the table of `sandbank_agent.tools` to a model agent."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import ConfigDict

from sandbank_agent import AsyncClient
from sandbank_agent.tools import Definition, Permission, RelayTools

from ...policy import Need
from ..inbox import DEFAULT_TIMEOUT, LONGEST_TIMEOUT, Inbox
from ..tools.executor import Executor
from ..tools.files import needs_path
from ..tools.tool import Parameters, Result, Tool


class _Arguments(Parameters):
    """Holds arguments that a `Definition` has already checked."""

    model_config = ConfigDict(extra="allow")


@dataclass(frozen=True)
class _TableTool(Tool[_Arguments]):
    definition: Definition = field(kw_only=True)

    def schema(self) -> dict[str, Any]:
        return self.definition.schema()

    def parse(self, args: Any) -> _Arguments:
        return _Arguments.model_construct(**self.definition.parse(args))


def table_tool(
    definition: Definition,
    permission: Permission,
    run: Callable[[dict[str, Any]], Awaitable[Result]],
    **options: Any,
) -> Tool[Any]:
    """A `Tool` that calls `run` with the checked arguments. `options` are fields of `Tool`."""

    async def needs(args: _Arguments, executor: Executor) -> list[Need]:
        id = permission.id_from and getattr(args, permission.id_from)
        needed = [Need(kind=permission.kind, action=permission.action, id=id)]
        if permission.path_action:
            needed += await needs_path(permission.path_action, "path")(args, executor)
        return needed

    return _TableTool(
        definition.name,
        definition.description,
        _Arguments,
        lambda args, _: run(dict(args)),
        definition=definition,
        needs=needs,
        changes_files=permission.path_action == "write",
        times_itself=True,
        **options,
    )


class ModelRelayTools(RelayTools):
    def __init__(self, client: AsyncClient, inbox: Inbox) -> None:
        super().__init__(client, DEFAULT_TIMEOUT, LONGEST_TIMEOUT)
        self._inbox = inbox

    def tools(self) -> list[Tool[Any]]:
        return [
            table_tool(tool, tool.permission, partial(self.run, tool), reads_files=False)
            for tool in self.table()
            if tool.permission
        ]

    async def wait(self, timeout: float) -> Result:
        """The messages themselves enter the conversation after this call's result."""
        await self._inbox.until(lambda: self._inbox.unread, timeout)
        return {"messages": len(self._inbox.unread)}

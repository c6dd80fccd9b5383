"""Where a workspace is kept. A backend stores objects, and named values called *cells*."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, Protocol

from ..store.objects import Entry, Store

Capability = Literal["sql", "invoke", "several-machines"]

HEAD = "head"  # The cell that names the newest revision.


class Backend(Protocol):
    """All methods block, and any number of threads and processes may call them."""

    @property
    def store(self) -> Store:
        """The store with the workspace's objects. A new object is durable only after `keep`."""

    @property
    def capabilities(self) -> frozenset[Capability]: ...

    def keep(self, ids: Collection[str]) -> None:
        """Make these objects of the store durable, and readable by everyone."""

    def prefetch(self, tree: Entry) -> None:
        """A hint that all of `tree` is about to be read."""

    def get(self, cell: str) -> str | None: ...

    def swap(self, cell: str, old: str | None, new: str | None) -> bool:
        """Durably set the cell if it still holds `old`. `None` means that it is absent."""

    def cut(self, old: str, new: str, needed: Collection[str]) -> bool:
        """Swap `HEAD`, and in the same step delete the backend's objects that are not `needed`."""

    def now(self) -> float:
        """The time on a clock that all users of the workspace share."""

    def sql(
        self, statement: str, parameters: Sequence[Any], limit: int
    ) -> list[dict[str, Any]]: ...

    def invoke(self, function: str, argument: Any) -> Any: ...

    def close(self) -> None: ...

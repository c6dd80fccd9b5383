"""The capability `volumes`, for a service that keeps them by name."""

import builtins
from abc import abstractmethod

from ..errors import ProviderError
from ..provider import Options
from ..sandbox import Sandbox
from .base import RemoteProvider


class ProviderWithVolumes(RemoteProvider):
    """The services put no labels on volumes, so these calls see all of the account's."""

    @abstractmethod
    async def _volumes(self) -> builtins.list[str]: ...

    @abstractmethod
    async def _make_volume(self, name: str) -> None: ...

    @abstractmethod
    async def _remove_volume(self, name: str) -> None: ...

    async def _create(self, options: Options) -> Sandbox:
        if options.volumes and (absent := options.volumes.keys() - await self.list_volumes()):
            problem = f"there is no volume {min(absent)}: make it with `create_volume`"
            raise ProviderError(problem, self.name)
        return await super()._create(options)

    async def create_volume(self, name: str) -> str:
        if name not in await self.list_volumes():
            async with self.calling():
                await self._make_volume(name)
        return name

    async def list_volumes(self) -> builtins.list[str]:
        async with self.calling():
            return sorted(await self._volumes())

    async def delete_volume(self, name: str) -> None:
        if name in await self.list_volumes():
            async with self.calling():
                await self._remove_volume(name)

"""Providers whose service has an HTTP API but no SDK for Python."""

import contextlib
import os
from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar
from urllib.parse import quote

import httpx2

from ..errors import ProviderError, SandboxError, SandboxNotFound
from .base import ProviderWithClient, error_for_status
from .ownership import Ledger


class RestProvider(ProviderWithClient):
    """The first of a subclass's `variables` holds the bearer token."""

    collection: ClassVar[str]
    """The path below which the sandboxes are."""

    @property
    @abstractmethod
    def _url(self) -> str: ...

    @cached_property
    def _client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {os.environ[self.variables[0]].strip()}"},
            timeout=httpx2.Timeout(120, connect=10),
            limits=httpx2.Limits(max_connections=None),  # Each running command holds one.
        )

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self._home, self.name, self._address())

    def _address(self, *parts: str) -> str:
        return self._url.rstrip("/") + self.collection + "".join(f"/{quote(p, '')}" for p in parts)

    async def _call(self, method: str, *parts: str, **request: Any) -> httpx2.Response:
        response = await self._client.request(method, self._address(*parts), **request)
        if response.status_code in (401, 402):
            raise ProviderError(f"the service refused the key in {self.variables[0]}")
        if not response.is_success:
            raise self._error_for(response)
        return response

    def _error_for(self, response: httpx2.Response) -> SandboxError:
        return error_for_status(response.status_code, response.text[:500], response.headers)

    async def _remove(self, sandbox_id: str) -> None:
        with contextlib.suppress(SandboxNotFound):
            await self._call("DELETE", sandbox_id)
        self._ledger.drop(sandbox_id)

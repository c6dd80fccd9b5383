"""Fly.io's Sprites, through `sprites-py` and pydantic-ai's backend for it."""

import json
import os
import re
from functools import cached_property

from pydantic_ai.workspaces import WorkspaceRef
from pydantic_ai_harness.sprites_sandbox import SpritesSandboxBackend
from sprites import AsyncSpritesClient, ListOptions, NetworkPolicy, PolicyRule
from sprites.exceptions import APIError, AuthenticationError, NotFoundError, SpriteError

from ..errors import ProviderError, RateLimited, SandboxError, SandboxNotFound
from ..options import Options
from .base import ALWAYS_HONOURED, ProviderWithClient, error_for_status
from .channel import BackendChannel, Channel
from .ownership import PREFIX, Record


class FlyProvider(ProviderWithClient):
    name = "fly"
    isolation = "a microVM in Fly.io's cloud, with an open network and none of this machine's files"
    capabilities = frozenset()
    honours = ALWAYS_HONOURED  # The API accepts a size and a region, and then ignores them.
    takes_allow_list = True
    sleeps_when_idle = True

    @cached_property
    def _client(self) -> AsyncSpritesClient:
        url = os.environ.get("SPRITES_API_URL") or "https://api.sprites.dev"
        return AsyncSpritesClient(os.environ["SPRITE_TOKEN"], url)

    async def _make(self, name: str, options: Options) -> str:
        sprite = await self._client.create_sprite(name)
        if allowed := [PolicyRule(host, "allow") for host in options.allowed_hosts]:
            await sprite.update_network_policy(NetworkPolicy([*allowed, PolicyRule("*", "deny")]))
        return name

    async def _records(self) -> list[Record]:
        records: list[Record] = []
        asked = ListOptions(prefix=PREFIX, max_results=50)
        while True:
            page = await self._client.list_sprites(asked)
            for sprite in page.sprites:
                # A warm or cold sprite is only idle: any call wakes it.
                created = sprite.created_at.timestamp() if sprite.created_at else 0
                records.append(Record(sprite.name, sprite.name, "running", created))
            if not (page.has_more and page.next_continuation_token):
                return records
            asked.continuation_token = page.next_continuation_token

    async def _connect(self, sandbox_id: str) -> Channel:
        ref = WorkspaceRef(provider="sprites", id=sandbox_id)
        return BackendChannel(SpritesSandboxBackend(client=self._client, ref=ref))

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        """A sprite pauses after 30 s without a call, unless it has a task that has not expired."""
        task = json.dumps({"expire": seconds})
        line = f"sprite-env curl -s -X PUT /v1/tasks/sandbank -d '{task}'"
        if (result := await (await self.channel(sandbox_id)).run(line)).exit_code:
            output = (result.stdout + result.stderr).strip()[-500:]
            raise ProviderError(f"the sprite may pause between commands: {output}")

    async def _remove(self, sandbox_id: str) -> None:
        await self._client.destroy_sprite(sandbox_id)

    def _translate(self, error: Exception) -> SandboxError | None:
        if isinstance(error, NotFoundError):
            return SandboxNotFound(str(error))
        if isinstance(error, AuthenticationError):
            return ProviderError("Fly.io refused the token in SPRITE_TOKEN")
        if isinstance(error, APIError) and error.is_rate_limit_error():
            return RateLimited(str(error), retry_after=error.get_retry_after_seconds())
        # Other refusals have their status only in their text.
        if isinstance(error, SpriteError) and (found := re.search(r"status (\d+)", str(error))):
            return error_for_status(int(found[1]), str(error))
        return None

"""Sends each command to the primary that has its keys, and follows failovers and resharding."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from redis.exceptions import AskError, ClusterDownError, MovedError, TryAgainError

from ..protocol import Unavailable
from .primary import Primary
from .scripts import Command
from .topology import ClusterTopology, Topology
from .url import Address, RedisUrl

_MIGRATION_TIMEOUT_SECONDS = 0.5
_MIGRATION_RETRY_SECONDS = 0.01


class Router:
    def __init__(self, url: RedisUrl, topology: Topology, required_replicas: int | None) -> None:
        self.topology = topology
        self._url, self._required_replicas = url, required_replicas
        self._primaries: dict[Address, Primary] = {}
        self._migrating_since: dict[int, float] = {}  # by hash slot

    def primaries(self) -> list[Primary]:
        return [self._primary_at(address) for address in self.topology.primaries()]

    def primary_of(self, slot: int) -> Primary:
        return self._primary_at(self.topology.primary_of(slot))

    async def run(self, commands: list[Command], *, replicated: bool = False) -> list[Any]:
        """Returns the replies, in order. The shards work at the same time, one pipeline each.

        A command that Redis refused gets a `ResponseError`. A command whose outcome is unknown
        gets an `Unavailable`, as does one that is to be `replicated` and has reached no replica.
        """
        if not isinstance(self.topology, ClusterTopology):
            return await self._run_at(self.topology.primary_of(0), commands, replicated)
        replies: list[Any] = [None] * len(commands)
        pending, is_first_attempt = list(range(len(commands))), True
        while pending:
            by_primary = defaultdict[Address, list[int]](list)
            for index in pending:
                by_primary[self.topology.primary_of(commands[index].slot)].append(index)
            pipelines = [
                self._run_at(address, [commands[index] for index in indexes], replicated)
                for address, indexes in by_primary.items()
            ]
            results = await asyncio.gather(*pipelines) if pipelines[1:] else [await pipelines[0]]
            pending = []
            for indexes, shard_replies in zip(by_primary.values(), results, strict=True):
                for index, reply in zip(indexes, shard_replies, strict=True):
                    replies[index] = reply
                    may_resend = self._note_reply(self.topology, commands[index].slot, reply)
                    if may_resend or (is_first_attempt and isinstance(reply, MovedError)):
                        pending.append(index)
            if pending and not is_first_attempt:
                await asyncio.sleep(_MIGRATION_RETRY_SECONDS)
            is_first_attempt = False
        return replies

    async def run_one(self, command: Command, *, replicated: bool = False) -> Any:
        """Returns the reply, or raises `Unavailable`."""
        [reply] = await self.run([command], replicated=replicated)
        if isinstance(reply, Exception):
            raise Unavailable(str(reply))
        return reply

    async def check_primaries(self) -> None:
        """Each primary keeps the result of its check, for `follow_topology` and the metrics."""

        async def check(primary: Primary) -> None:
            with suppress(Unavailable):
                await primary.check()

        await asyncio.gather(*map(check, self.primaries()))

    async def follow_topology(self) -> None:
        """Looks for new primaries if there is a reason to, and disconnects from former ones."""
        if self.topology.needs_refresh or any(primary.failure for primary in self.primaries()):
            await self.topology.refresh()
        for address in self._primaries.keys() - {primary.address for primary in self.primaries()}:
            await self._primaries.pop(address).close()

    async def close(self) -> None:
        for primary in self._primaries.values():
            await primary.close()
        await self.topology.close()

    def _primary_at(self, address: Address) -> Primary:
        if address not in self._primaries:
            primary = Primary(address, self._url, self.topology, self._required_replicas)
            # After a failover, the former primary gets a moment to come back as a replica.
            others = [other.expected_replicas for other in self._primaries.values()]
            primary.expected_replicas = max(others, default=0)
            self._primaries[address] = primary
        return self._primaries[address]

    async def _run_at(
        self, address: Address, commands: list[Command], replicated: bool
    ) -> list[Any]:
        if not commands:
            return []
        encoded = [command.encoded for command in commands]
        try:
            return await self._primary_at(address).run(encoded, replicated=replicated)
        except Unavailable as error:
            return [error] * len(commands)

    def _note_reply(self, cluster: ClusterTopology, slot: int, reply: Any) -> bool:
        """Learns from a redirection, and returns whether to send the command again.

        That is safe, because Redis has not run a command that it redirects.

        While a slot is migrating, neither of its two servers runs a script unless it has all the
        declared keys, and a session always lacks some. So the command waits for the migration to
        end. If that takes long, the slot's commands fail at once and hold up no others.
        """
        if isinstance(reply, MovedError):
            cluster.note_moved(slot, Address(reply.host or self._url.addresses[0].host, reply.port))
        if isinstance(reply, AskError | TryAgainError):  # a `MovedError` is an `AskError`
            since = self._migrating_since.setdefault(slot, time.monotonic())
            return time.monotonic() - since < _MIGRATION_TIMEOUT_SECONDS
        if isinstance(reply, ClusterDownError):
            cluster.needs_refresh = True
        self._migrating_since.pop(slot, None)
        return False

"""One connection to Redis, which never repeats a command that may have taken effect."""

import asyncio
import os
import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from redis.asyncio.connection import Connection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, ReadOnlyError, RedisError, ResponseError

from ...errors import StartupError
from ..protocol import Unavailable
from .scripts import LOAD_ALL

_PATIENCE_SECONDS = 2
_SLOWEST_BYTES_A_SECOND = 4_000_000
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class Server:
    """A Redis as its URL describes it. `location` leaves out the password."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if not (re.fullmatch(r"/?\d*", parts.path) and parts.hostname):
                raise ValueError
            if "#" in url or "@" in parts.query:  # what looks like the host may be a password
                raise ValueError
            self._options: dict[str, Any] = dict(parse_url(parts.geturl()))
        except ValueError:
            raise StartupError(
                "The store's URL must look like redis://USER:PASSWORD@HOST:6379/0, or rediss:// "
                "for TLS. Percent-encode any of /?#@%[] in the password."
            ) from None
        allowed = _TLS_FILES if parts.scheme == "rediss" else ()
        if any(name not in allowed for name, _ in parse_qsl(parts.query, keep_blank_values=True)):
            raise StartupError(
                f"The store's URL takes no options but {', '.join(_TLS_FILES)}, and those only "
                "with rediss://. User, password and database go in as USER:PASSWORD@HOST:6379/0."
            )
        if allowed:
            self._options["ssl_check_hostname"] = True  # not the default before redis-py 6
            for name in allowed:
                if name in self._options and not os.access(self._options[name], os.R_OK):
                    raise StartupError(
                        f"Cannot read the file that {name} names in the store's URL."
                    )
        self.database: int = self._options.get("db", 0)
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{self.database}"

    def connection(self) -> Connection:
        options: dict[str, Any] = {**self._options, "protocol": 2, "socket_timeout": None}
        kind: type[Connection] = options.pop("connection_class", Connection)
        return kind(**options, retry=Retry(NoBackoff(), 0))


class Link:
    """Callers take turns. All who waited during a failure fail too, so none waits twice."""

    def __init__(self, server: Server) -> None:
        self._connection = server.connection()
        self._turn = asyncio.Lock()
        self._failure: Exception | None = None

    async def ask(self, command: bytes) -> Any:
        [reply] = await self.pipeline([command])
        if isinstance(reply, ResponseError):
            raise Unavailable(str(reply))
        return reply

    async def pipeline(self, commands: list[bytes]) -> list[Any]:
        """The replies, with a `ResponseError` for each command that Redis refused."""
        known_failure = self._failure
        async with self._turn:
            if self._failure is known_failure:
                try:
                    return await self._run(commands)
                except BaseException as error:
                    await self.close()
                    if not isinstance(error, RedisError | OSError):
                        raise
                    self._failure = error
            raise Unavailable(str(self._failure) or "it does not answer")

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)

    async def _run(self, commands: list[bytes]) -> list[Any]:
        replies = await self._exchange(commands)
        if unknown := [i for i, reply in enumerate(replies) if isinstance(reply, NoScriptError)]:
            again = await self._exchange([*LOAD_ALL, *(commands[i] for i in unknown)])
            for index, reply in zip(unknown, again[len(LOAD_ALL) :], strict=True):
                replies[index] = reply
        if any(isinstance(reply, ReadOnlyError) for reply in replies):
            await self.close()  # after a failover, the same name leads to the new primary
        return replies

    async def _exchange(self, commands: list[bytes]) -> list[Any]:
        connection, data = self._connection, b"".join(commands)
        patience = _PATIENCE_SECONDS + len(data) / _SLOWEST_BYTES_A_SECOND
        replies: list[Any] = []
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(patience) as deadline:
            await connection.send_packed_command(data, check_health=False)
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except ResponseError as error:
                    replies.append(error)
                if not deadline.expired():  # many large replies are no outage
                    deadline.reschedule(loop.time() + patience)
        return replies

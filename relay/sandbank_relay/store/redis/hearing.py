"""Wake-ups from other nodes: published at once, and checked against each session's pulse."""

import asyncio
import logging
from contextlib import suppress

from msgspec import DecodeError, msgpack
from redis.exceptions import NoPermissionError, RedisError

from ..protocol import Listeners
from .link import Server
from .scripts import command

logger = logging.getLogger(__name__)

_SILENCE_SECONDS = 5  # every node publishes a beat each second
_RETRY_SECONDS = 0.2

_decode = msgpack.Decoder(tuple[str, str, int, int, list[str]]).decode


class Hearing:
    def __init__(self, server: Server, channel: str, origin: str, listeners: Listeners) -> None:
        self._connection = server.connection()
        self._channel, self._origin, self._listeners = channel, origin, listeners
        self._pulses: dict[str, int] = {}

    async def run(self) -> None:
        while True:
            try:
                await self._subscribe()
            except NoPermissionError:
                logger.warning(
                    "This Redis user may not subscribe, so news from other nodes takes up to a "
                    "second. Add &sandbank:* and +subscribe to its ACL, and restart this node."
                )
                return
            except (RedisError, OSError):
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                await self._connection.disconnect(nowait=True)

    def check(self, pulses: dict[str, int]) -> None:
        """Wakes the sessions of which less was heard than these pulses; 0 is for a removed one."""
        watched = self._listeners.sessions()
        self._pulses = {name: pulse for name, pulse in self._pulses.items() if name in watched}
        for session, pulse in pulses.items():
            heard = self._pulses.get(session, -1)
            if heard < pulse or (heard and not pulse):
                self._pulses[session] = pulse
                self._listeners.wake(session, None)

    async def _subscribe(self) -> None:
        async with asyncio.timeout(_SILENCE_SECONDS):
            await self._connection.send_packed_command(command("SUBSCRIBE", self._channel))
            await self._connection.read_response()
        for session in list(self._listeners.sessions()):
            self._listeners.wake(session, None)
        while True:
            async with asyncio.timeout(_SILENCE_SECONDS):
                *_, news = await self._connection.read_response()
            with suppress(DecodeError):  # a beat
                self._hear(*_decode(news))

    def _hear(
        self, origin: str, session: str, previous: int, pulse: int, topics: list[str]
    ) -> None:
        if session in self._listeners.sessions():
            heard, self._pulses[session] = self._pulses.get(session), pulse
            if heard != previous:
                self._listeners.wake(session, None)
            elif origin != self._origin:
                self._listeners.wake(session, topics)

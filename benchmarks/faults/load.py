"""Real clients that send, receive and count while the faults strike, and note what they saw."""

import asyncio
import itertools
import logging
import secrets
import time
from contextlib import AsyncExitStack

from sandbank_agent import connect
from support.wire import ADMIN

logger = logging.getLogger(__name__)

TRANSPORTS = ("websocket", "http")
SENDERS = [f"sender-{n}" for n in range(4)]
READERS = [f"reader-{n}" for n in range(2)]
COUNTERS = [f"counter-{n}" for n in range(4)]
WINDOW = 16  # unconfirmed sends of one sender
LEASE_SECONDS = 3
DRAIN_SECONDS = 60


async def record(deployment, messages, faults, random):
    """The history of a fresh session. A call that fails in spite of its retries is raised."""
    async with AsyncExitStack() as stack:

        def client(token, **options):
            options |= {"session_id": session, "token": token, "lease": LEASE_SECONDS}
            return stack.enter_async_context(connect(deployment.front.url, **options))

        session = deployment.session = secrets.token_hex(8)
        boss = await client(ADMIN, transport="http")
        await boss.call("session.create")
        agents = {}
        for name, transport in zip(SENDERS + READERS + COUNTERS, itertools.cycle(TRANSPORTS)):
            token = secrets.token_hex(16)
            await boss.call("session.register", name=name, sandboxId=name, token=token)
            agents[name] = await client(token, name=name, transport=transport)
        load = Load(boss, agents, random)
        await load.run(deployment, messages, faults)
        return load.history


class Load:
    def __init__(self, boss, agents, random):
        self.boss, self.agents, self.random = boss, agents, random
        self.history = []
        self.numbers = itertools.count()
        self.windows = {name: asyncio.Semaphore(WINDOW) for name in SENDERS}
        self.counting = True

    def note(self, event, **details):
        self.history.append({"event": event, **details})

    async def run(self, deployment, messages, faults):
        loop = asyncio.get_running_loop()
        deployment.send_one_more = lambda: asyncio.run_coroutine_threadsafe(
            self.send_one_more(), loop
        ).result()
        async with asyncio.TaskGroup() as group:
            readers = [group.create_task(self.read(name)) for name in READERS]
            counters = [group.create_task(self.count(name)) for name in COUNTERS]
            for index, fault in enumerate(faults):
                logger.info("Fault %d of %d: %s", index + 1, len(faults), fault.__name__)
                await self.round(deployment, fault, len(range(index, messages, len(faults))))
            # Until a failover is over, the old primary may still show what the new one lacks.
            await asyncio.to_thread(deployment.primary)
            self.counting = False
            await asyncio.wait(counters)
            await self.drain()
            for reader in readers:
                reader.cancel()
        await self.audit()

    async def round(self, deployment, fault, messages):
        """Sends this many messages, and sets the fault off within the first half of them."""
        strike = self.random.randrange(messages // 2)
        routes = [
            (self.random.choice(SENDERS), self.random.choice(READERS)) for _ in range(messages)
        ]
        async with asyncio.TaskGroup() as group:
            for index, (sender, reader) in enumerate(routes):
                await self.windows[sender].acquire()
                group.create_task(self.send(sender, reader, next(self.numbers)))
                if index == strike:
                    self.note("fault", name=fault.__name__)
                    group.create_task(asyncio.to_thread(fault, deployment, self.random))

    async def send_one_more(self):
        await self.windows[SENDERS[0]].acquire()
        # In a task, as in `round`, so that the sends begin in the order of their numbers.
        await asyncio.create_task(self.send(SENDERS[0], READERS[0], next(self.numbers)))

    async def send(self, sender, reader, number):
        id = await self.agents[sender].send(reader, "number", number)
        self.note("confirmed", sender=sender, reader=reader, number=number, id=id)
        self.windows[sender].release()

    async def read(self, reader):
        async for message in self.agents[reader].messages(prefetch=100):
            route = {"sender": message.sender, "reader": reader}
            self.note(
                "delivered", **route, number=message.payload, id=message.id, attempt=message.attempt
            )

    async def count(self, name):
        while self.counting:
            value = await self.agents[name].context.update("counter", lambda n: (n or 0) + 1)
            self.note("counted", agent=name, value=value)
            await asyncio.sleep(0.02)

    async def drain(self):
        """Waits for empty inboxes. What is still there at the deadline shows as undelivered."""
        deadline = time.monotonic() + DRAIN_SECONDS
        while any(a.pending for a in await self.boss.agents()) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)

    async def audit(self):
        """Adds the store's own account: the counter, and each message in its event log."""
        self.note("total", value=await self.boss.context.get("counter", 0))
        page = {"cursor": 0}
        while True:
            page = await self.boss.call("events.read", after=page["cursor"], limit=1000)
            if not page["events"]:
                return
            for message in (e["data"] for e in page["events"] if e["kind"] == "message.sent"):
                route = {"sender": message["from"], "reader": message["to"]}
                self.note("stored", **route, number=message["payload"], id=message["id"])

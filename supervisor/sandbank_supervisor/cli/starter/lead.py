"""Shares the texts among the workers, and adds up their word counts."""

import asyncio

from sandbank_agent import connect


async def main() -> None:
    async with connect() as agent:
        texts = await agent.context.get("texts")
        workers = [peer.name for peer in await agent.agents() if peer.name.startswith("worker")]
        for number, text in enumerate(texts):
            await agent.send(workers[number % len(workers)], "count", {"id": number, "text": text})

        counts: dict[int, int] = {}  # by id, since a restarted worker may answer twice
        while len(counts) < len(texts):
            for message in await agent.recv(wait=30):
                if message.type == "agent.failed":
                    raise SystemExit(f"{message.payload['name']} failed")
                counts[message.payload["id"]] = message.payload["words"]

        for worker in workers:
            await agent.send(worker, "stop")
        total = sum(counts.values())
        await agent.complete("success", f"{total} words in {len(texts)} texts", {"words": total})


asyncio.run(main())

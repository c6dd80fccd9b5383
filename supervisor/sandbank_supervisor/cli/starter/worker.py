"""Counts the words of each text that it is sent, until it is told to stop."""

import asyncio

from sandbank_agent import connect


async def main() -> None:
    async with connect() as agent:
        async for message in agent.messages():
            if message.type != "count":  # `stop`, or an `agent.failed` notice about the lead
                break
            answer = {"id": message.payload["id"], "words": len(message.payload["text"].split())}
            await agent.send(message.sender, "counted", answer)
        await agent.complete("success", "No more texts")


asyncio.run(main())

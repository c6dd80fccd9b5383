"""A worker analyses the files that it is sent, until it is told to stop."""

import asyncio
from contextlib import suppress

from complexity import analyse

from sandbank_agent import RecipientGone, connect


async def main():
    async with connect() as agent:
        top = await agent.context.get("top")
        done = 0

        # A message is acknowledged only when the loop asks for the next. If this process is
        # killed in the middle of a batch, the one that replaces it gets that batch again.
        async for message in agent.messages():
            if message.type != "analyse":  # `stop`, or `agent.failed` about the lead
                break
            batch, files = message.payload["batch"], message.payload["files"]
            print(f"Batch {batch}: {len(files)} files", flush=True)  # goes to this agent's log

            # Blocking is fine: the client renews the message's lease from a thread of its own.
            report = analyse(await agent.context.get("folder"), files, top)
            with suppress(RecipientGone):  # The lead has ended, and needs no more reports.
                await agent.send(message.sender, "report", {"batch": batch, "report": report})
            done += len(files)

        await agent.complete("success", f"Analysed {done} {'file' if done == 1 else 'files'}")


asyncio.run(main())

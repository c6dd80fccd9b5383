"""The lead deals the files out to the workers, and merges their reports."""

import asyncio
import os

from complexity import STANDARD_LIBRARY, describe, find_sources, merge

from sandbank_agent import connect

BATCHES_PER_WORKER = 12


async def main():
    folder = os.path.normpath(os.environ.get("FOLDER") or STANDARD_LIBRARY)
    files = find_sources(folder)

    # connect() reads the relay's address and this agent's name from SANDBANK_* variables.
    async with connect() as agent:
        if not files:
            # The workers hear of this through an `agent.failed` message.
            await agent.complete("failure", f"There are no Python files in {folder}")
            return

        # The whole team is registered before anyone starts, and mail waits in an inbox.
        workers = [peer.name for peer in await agent.agents() if peer.name != agent.name]
        await agent.context.set("folder", folder)
        batches = min(len(files), BATCHES_PER_WORKER * len(workers))
        for batch in range(batches):
            job = {"batch": batch, "files": files[batch::batches]}
            await agent.send(workers[batch % len(workers)], "analyse", job)

        # A worker that dies just after it reports will report that batch again. Keeping reports
        # by their batch makes the repeat harmless.
        reports = {}
        async for message in agent.messages():
            if message.type == "agent.failed":  # That worker's batches will never come.
                await agent.complete("failure", f"{message.payload['name']} failed")
                return
            reports[message.payload["batch"]] = message.payload["report"]
            if len(reports) == batches:
                break

        report = merge(reports.values(), await agent.context.get("top"))
        await agent.complete("success", describe(folder, report), result=report)
        for worker in workers:
            await agent.send(worker, "stop", strict=False)  # The worker may have ended.


asyncio.run(main())

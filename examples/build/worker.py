"""A worker builds targets from the job board, and tells the others about those that it built."""

import asyncio
from contextlib import suppress
from functools import partial

from compiler import build, interface, parse

from sandbank_agent import RecipientGone, connect

interfaces = {}


def own_interface(target):
    """Computes the interface again if this process did not build the target, as after a restart."""
    if target not in interfaces:
        interfaces[target] = interface(parse(target))
    return interfaces[target]


async def answer_questions(agent):
    async for message in agent.messages():
        if message.type == "interface":
            await message.reply(own_interface(message.payload))


async def interface_of(agent, job):
    """Asks the worker that built the target. If that worker has ended, the ask fails at once."""
    if job.holder != agent.name:
        with suppress(RecipientGone):
            return await agent.ask(job.holder, "interface", job.title)
        await agent.call("events.emit", type="builder_gone", data=job.title)
    return own_interface(job.title)


async def work_on(agent, job):
    # xml/dom and xml/sax are independent jobs, but both rewrite the manifest of xml.
    package = job.title.partition("/")[0]
    async with agent.lock(package):
        manifest = await agent.context.get(f"manifest/{package}", {})
        needed = [other for other in await agent.list_jobs() if other.id in job.after]
        needed_interfaces = {other.title: await interface_of(agent, other) for other in needed}

        modules = parse(job.title)
        interfaces[job.title] = interface(modules)
        result = build(job.title, modules, needed_interfaces)
        await agent.context.set(f"manifest/{package}", {**manifest, job.title: result})
    return result


async def main():
    async with connect() as agent:
        answering = asyncio.create_task(answer_questions(agent))
        await agent.work(partial(work_on, agent))  # Returns when no job is open.
        answering.cancel()
        await agent.complete("success", "The bytecode is in out/")


asyncio.run(main())

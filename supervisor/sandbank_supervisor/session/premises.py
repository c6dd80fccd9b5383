"""A run's folder, its relay and its session there: made anew, or taken over from the dead."""

import contextlib
from pathlib import Path

from ..errors import SupervisorError
from ..lifecycle.journal import journals
from ..lifecycle.past import Past
from ..link.link import Address, Link, embedded_relay
from ..runs import LiveRun


async def open_premises(
    resources: contextlib.AsyncExitStack,
    home: Path,
    remote: Address | None,
    workspace: str | None,
    resume: str | None,
) -> tuple[LiveRun, Link, Past]:
    run = LiveRun(home, resume)
    resources.callback(run.release)
    terms = {"remote": remote and remote.url, "workspace": workspace}
    for key, what in (("remote", "relay"), ("workspace", "workspace")):
        if run.is_resumed and (before := run.details.get(key)) != terms[key]:
            had = f"the {what} {before}" if before else f"no {what} named"
            raise SupervisorError(f"run {run.id} began with {had}: resume it with the same")
    run.details |= terms
    past = Past(journals(run.folder))
    await past.end_sandboxes(run.folder, home)
    address = remote or await resources.enter_async_context(embedded_relay(run, home))
    run.record(address.url)
    link = await resources.enter_async_context(Link(address, run.id, run.earlier_token))
    if run.is_resumed:
        await past.read(link)
    return run, link, past

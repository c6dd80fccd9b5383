"""What an operator's tools ask about a session. Nothing here changes it."""

import asyncio
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw
from msgspec.json import decode

from .. import limits
from ..node.connection import Call
from ..node.node import Node
from ..node.scope import Caller, Scope
from ..rpc import errors
from ..rpc.errors import RpcError
from ..rpc.frames import restore_lone_surrogates
from ..rpc.params import Name, Params, Position, Prefix
from ..rpc.table import Access, method
from ..run_folder import Part
from ..store.steps import (
    DEPARTED,
    EVENTS,
    LETTER,
    Count,
    Events,
    Get,
    Letter,
    Pending,
    Scan,
    Since,
    Waiting,
)
from . import tokens
from .board import id_of
from .context import CONTEXT
from .records import (
    FAILED_JOB,
    GET_SESSION,
    GET_SUPERVISOR,
    JOB_RESULT,
    JOB_SPEC,
    Departure,
    session_of,
    session_state,
)

_LAST_LOOK_SECONDS = 10


class Overview(Params):
    watcher: Name | None = None
    done: bool = False


@method("session.overview", Access.AUDIT)
async def overview(call: Call, params: Overview) -> object:
    """Gives the session's state, what needs attention in it, and what the caller may do."""
    node, session_id = call.node, call.caller.session
    outcome = await call.attempt([GET_SESSION, GET_SUPERVISOR, Count(LETTER), Count(FAILED_JOB)])
    stored, supervisor, letters, failed_jobs = outcome.results
    session = session_of(stored)
    if params.watcher:
        node.watchers.note(session_id, params.watcher, is_done=params.done)
    state = session_state(session, supervisor, outcome.now, node.ms_since_outage(session_id))
    if state == "open" and node.run_folder and node.run_folder.is_over:
        state = "interrupted"
    return {
        "state": state,
        "clock": outcome.stamp - 1,
        "deadLetters": letters.count,
        "failedJobs": failed_jobs.count,
        "mayChange": call.caller.manages and not session.closed,
        "hasRunFolder": node.run_folder is not None,
        "closingToken": tokens.closing_token(node, session_id, session)
        if call.caller.manages
        else None,
    }


async def let_watchers_finish(node: Node) -> None:
    """Waits a little for the consoles of closed sessions to read how those ended.

    A run's own relay stops right after its session closes, and there is no other to ask.
    """
    deadline = time.monotonic() + _LAST_LOOK_SECONDS
    closed = set()
    for session_id in node.watchers.sessions():
        with suppress(RpcError):
            [stored] = await Scope(node.committer, Caller(session_id)).read(GET_SESSION)
            if stored and session_of(stored).closed:
                closed.add(session_id)
    while closed & node.watchers.sessions() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


class ListDeparted(Params):
    after: Prefix = ""
    names: Annotated[list[Name], Meta(max_length=limits.PAGE_ITEMS)] | None = None


@method("session.departed", Access.AUDIT)
async def list_departed(call: Call, params: ListDeparted) -> object:
    """Lists the agents that were unregistered, by name. Closing unregisters every agent."""
    if params.names is None:
        [records] = await call.read(Scan(DEPARTED, after=params.after))
    else:
        records = list(filter(None, await call.read_all([Get(DEPARTED, n) for n in params.names])))
    departures = [decode(record.value, type=Departure) for record in records]
    fields = ("name", "parent", "registered", "status", "summary")
    return {"agents": [{field: getattr(each, field) for field in fields} for each in departures]}


@method("message.waiting", Access.AUDIT)
async def list_waiting(call: Call, params: Params) -> object:
    """Gives, for each inbox, the ids of the messages that wait to be delivered, or redelivered."""
    [pending] = await call.read(Pending())
    names = [name for name, count in pending.items() if count]
    most = min(limits.PAGE_ITEMS, limits.IDS_IN_CALL // max(len(names), 1))
    outcome = await call.attempt([Waiting(name, most) for name in names])
    inboxes = [
        {"name": name, "ids": [str(id) for id in ids], "more": len(ids) == most}
        for name, ids in zip(names, outcome.results, strict=True)
    ]
    return {"inboxes": inboxes, "clock": outcome.stamp - 1}


class Search(Params):
    text: Annotated[str, Meta(min_length=1, max_length=limits.NAME_LENGTH)]
    within: Literal["events", "context", "jobs", "results", "letters"]
    after: Position = 0


_KINDS = {"context": CONTEXT, "jobs": JOB_SPEC, "results": JOB_RESULT, "letters": LETTER}
_CONTENT_FIELDS = ("payload", "value", "data", "summary", "result")


@method("session.search", Access.AUDIT)
async def search(call: Call, params: Search) -> object:
    """Searches the whole payloads and values of one page of events or records, in any case."""
    forgotten = 0
    if params.within == "events":
        events, history = await call.read(Events(params.after), Count(EVENTS))
        items = [(str(event.seq), event.data) for event in events]
        cursor, forgotten = events[-1].seq if events else None, history.forgotten
    else:
        kind = _KINDS[params.within]
        [records] = await call.read(Since(kind, params.after))
        is_job = kind in (JOB_SPEC, JOB_RESULT)
        items = [(id_of(each.key) if is_job else each.key, each.value) for each in records]
        cursor = records[-1].version if records else None
    ids = await asyncio.to_thread(_matching, items, params.within, params.text)
    return {"ids": ids, "cursor": cursor, "forgotten": forgotten}


def _matching(items: Iterable[tuple[str, bytes]], within: str, text: str) -> list[str]:
    # The text may be typed as it reads (C:\data), or as JSON has it ("path":"C:\\data").
    forms = {text.lower(), json.dumps(text.lower(), ensure_ascii=False)[1:-1]}
    return [
        id
        for id, stored in items
        if any(form in content for content in _contents(stored, within) for form in forms)
    ]


def _contents(stored: bytes, within: str) -> list[str]:
    """Returns the user's data in lower case, without the fields that the relay adds."""
    if within == "results":
        return [_as_plain_json(stored)]
    if within == "letters":
        stored = bytes(decode(stored, type=Letter).body)
    fields = decode(stored, type=dict[str, Raw])
    return [_as_plain_json(bytes(fields[name])) for name in _CONTENT_FIELDS if name in fields]


def _as_plain_json(value: bytes) -> str:
    """Returns JSON in lower case. If it has escapes, a copy with plain letters is appended."""
    text = restore_lone_surrogates(value).decode()
    if "\\" in text:
        parsed: Any = json.loads(text, parse_int=str, parse_float=str)
        text += json.dumps(parsed, ensure_ascii=False)
    return text.lower()


class ReadRun(Params):
    agent: Name
    part: Part


@method("run.read", Access.AUDIT)
async def read_run(call: Call, params: ReadRun) -> object:
    """Gives an agent's log, conversation or diff. Only a run's own relay can."""
    await call.clock()  # The step fails if the caller's token has been revoked.
    if (folder := call.node.run_folder) is None:
        raise errors.refused("not_found", "This relay belongs to no run, so it has no run folder")
    content = await asyncio.to_thread(folder.read, params.agent, params.part)
    return {"content": content}

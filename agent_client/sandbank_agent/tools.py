"""The tools through which a model works with its team, each declared and implemented once.

Two adapters offer this table: the MCP server in `sandbank_agent.mcp`, and the supervisor's model
agents. To add a tool, add a method to `RelayTools` and decorate it with `@tool`. Its docstring is
the description that the model reads. Both adapters, the policy and the team file then know it.

The module needs only the standard library. Running the tools needs Python 3.11, as both
adapters do.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from .client import AsyncClient
from .errors import ClaimLost, Conflict
from .jobs import Job
from .locks import HeldLock
from .wire import REQUESTS, loads, lock_key

Result = dict[str, Any]


class ToolError(Exception):
    """A failure that the model gets as `{"error": message, **details}`."""

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details
        self.result: Result = {"error": message, **details}


class NotYet(ToolError):
    """The time to wait has passed. Nothing went wrong, and the model may call again."""


@dataclass(frozen=True)
class Type:
    """A type of parameter. `convert` returns the value to use, or raises `ValueError`."""

    schema: dict[str, Any]
    expected: str
    convert: Callable[[Any], Any]


def _checked(value: Any, is_valid: bool) -> Any:
    if not is_valid:
        raise ValueError
    return value


def _decoded(value: Any) -> Any:
    """Models often write a number, a boolean or a list as text."""
    return loads(value) if isinstance(value, str) else value


def _to_text(value: Any) -> Any:
    return _checked(value, isinstance(value, str))


def _to_id(value: Any) -> Any:
    """Ids look like numbers, and models often send them as such."""
    return str(value) if type(value) is int else _to_text(value)


def _to_boolean(value: Any) -> Any:
    value = _decoded(value)
    return bool(_checked(value, value in (True, False)))


def _to_number(value: Any) -> Any:
    value = _decoded(value)
    return _checked(value, type(value) in (int, float) and value >= 0)


def _to_integer(value: Any) -> Any:
    number = _to_number(value)
    return int(_checked(number, number % 1 == 0))


def _list_of(item: Type, expected: str) -> Type:
    def convert(value: Any) -> Any:
        items = _decoded(value)
        return [item.convert(each) for each in _checked(items, isinstance(items, list))]

    return Type({"type": "array", "items": item.schema}, expected, convert)


def _one_of(*choices: str) -> Type:
    schema = {"type": "string", "enum": list(choices)}
    return Type(schema, " or ".join(choices), lambda value: _checked(value, value in choices))


TEXT = Type({"type": "string"}, "text", _to_text)
ID = Type({"type": "string"}, "an id", _to_id)
BOOLEAN = Type({"type": "boolean"}, "true or false", _to_boolean)
INTEGER = Type({"type": "integer", "minimum": 0}, "a whole number, 0 or more", _to_integer)
SECONDS = Type({"type": "number", "minimum": 0}, "a number of seconds, 0 or more", _to_number)

# OpenAI and Gemini refuse a schema without a type, so this one lists the types. Its open object
# also keeps a tool out of OpenAI's strict mode, in which every object would have to be empty.
_ITEMS = [
    *({"type": name} for name in ("string", "number", "boolean", "null")),
    {"type": "object", "additionalProperties": True},
]
_ARRAY = {"type": "array", "items": {"anyOf": _ITEMS}}
JSON = Type(
    {"anyOf": [*_ITEMS, {"type": "array", "items": {"anyOf": [*_ITEMS, _ARRAY]}}]},
    "any JSON",
    lambda value: value,
)

REQUIRED: Any = object()


@dataclass(frozen=True)
class Parameter:
    """A parameter with a `default` is optional, and null stands for that default."""

    type: Type
    description: str
    default: Any = REQUIRED

    def schema(self) -> dict[str, Any]:
        schema = self.type.schema
        if self.default is not REQUIRED and self.type is not JSON:
            schema = {"anyOf": [schema, {"type": "null"}]}
        default = {} if self.default in (REQUIRED, None) else {"default": self.default}
        return {**schema, "description": self.description, **default}


@dataclass(frozen=True)
class Definition:
    """What a model is told about a tool, and the check of the arguments that it sends."""

    name: str
    description: str
    parameters: Mapping[str, Parameter]

    def schema(self) -> dict[str, Any]:
        properties = {name: parameter.schema() for name, parameter in self.parameters.items()}
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        required = [name for name, each in self.parameters.items() if each.default is REQUIRED]
        return {**schema, "required": required} if required else schema

    def parse(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a value for every parameter, or raises a `ToolError` that lists the mistakes."""
        arguments = {}
        problems = [f"{name}: no such parameter" for name in given if name not in self.parameters]
        for name, parameter in self.parameters.items():
            if given.get(name) is None and parameter.default is not REQUIRED:
                arguments[name] = parameter.default
            elif name not in given:
                problems.append(f"{name}: is required")
            else:
                try:
                    arguments[name] = parameter.type.convert(given[name])
                except (ValueError, RecursionError):
                    problems.append(f"{name}: must be {parameter.type.expected}")
        if problems:
            mistakes, names = "; ".join(problems[:10]), ", ".join(self.parameters) or "nothing"
            raise ToolError(f"Bad input for {self.name} ({mistakes}). It takes: {names}.")
        return arguments


@dataclass(frozen=True)
class Permission:
    """What a policy must grant for a call. The parameter `id_from` gives the id to check."""

    kind: str
    action: str
    id_from: str | None = None
    path_action: str | None = None
    """Whether the call also reads or writes the file that its parameter `path` names."""


@dataclass(frozen=True)
class RelayTool(Definition):
    method: str
    permission: Permission | None
    """None for a tool that the supervisor does not offer to its own agents."""
    waits: bool
    """Whether it waits for other agents. Such a tool also has the parameter `timeout`."""


RELAY_TOOLS: dict[str, RelayTool] = {}

Method = TypeVar("Method", bound=Callable[..., Awaitable[object]])


def tool(
    name: str, permission: Permission | None, /, *, waits: bool = False, **parameters: Parameter
) -> Callable[[Method], Method]:
    """Enters a method of `RelayTools` in the table."""

    def register(method: Method) -> Method:
        description = " ".join((method.__doc__ or "").split())
        entry = RelayTool(name, description, parameters, method.__name__, permission, waits)
        RELAY_TOOLS[name] = entry
        return method

    return register


_RECIPIENT = Parameter(TEXT, "An agent's name, or orchestrator.")
_MESSAGE = Parameter(JSON, "Text, or any JSON that the recipient expects.")
_MESSAGE_TYPE = "A label that tells the recipient what kind of message this is."
_KEY = Parameter(TEXT, "The name of the value.")
_PATH = Parameter(TEXT, "A file or folder, such as src/parser.")
_FILE = Parameter(TEXT, "A file: absolute, or relative to your working folder.")
_ARTIFACT = Parameter(TEXT, "The name of the artifact, such as build/app.tar.")
_RESULT = Parameter(JSON, "The result of the work: text, or any JSON.", None)


class RelayTools:
    """The tools of one agent, and the locks and job that it holds until its client closes.

    An adapter subclasses this to implement `wait`, because each shows mail in its own way.
    Lock and ClaimJob can be repeated, so nothing is stranded if a result never reaches the model.
    """

    def __init__(self, client: AsyncClient, default_timeout: float, longest_timeout: float) -> None:
        self.client = client
        self._default_timeout, self._longest_timeout = default_timeout, longest_timeout
        self._locks: dict[str, tuple[AbstractAsyncContextManager[object], HeldLock]] = {}
        self._lock_context = contextvars.Context()
        self._locking = asyncio.Lock()
        self._claim: tuple[Job, object] | None = None
        self._claiming = asyncio.Lock()

    def table(self) -> list[RelayTool]:
        """Every tool, with this adapter's `timeout` for those that wait."""
        description = f"Seconds to wait. The maximum is {self._longest_timeout:g}."
        timeout = Parameter(SECONDS, description, self._default_timeout)
        return [
            replace(each, parameters={**each.parameters, "timeout": timeout})
            if each.waits
            else each
            for each in RELAY_TOOLS.values()
        ]

    async def run(self, tool: RelayTool, arguments: dict[str, Any]) -> Any:
        """Runs a tool of `table()` with the arguments that its `parse` returned."""
        if tool.waits:
            arguments = {**arguments, "timeout": min(arguments["timeout"], self._longest_timeout)}
        # A Task that was sent as a message would bypass plan mode.
        if "to" in arguments and arguments.get("type") in REQUESTS:
            raise ToolError("That message type is reserved by Sandbank. Choose another type.")
        return await getattr(self, tool.method)(**arguments)

    @tool(
        "SendMessage",
        Permission("relay.message", "send", "to"),
        to=_RECIPIENT,
        message=_MESSAGE,
        type=Parameter(TEXT, _MESSAGE_TYPE, "message"),
        steer=Parameter(
            BOOLEAN, "Deliver it before other messages. It may interrupt the recipient.", False
        ),
    )
    async def send(self, to: str, message: Any, type: str, steer: bool) -> Result:
        """Send a message to another agent, without waiting for an answer."""
        id = await self.client.send(to, type, message, priority="steer" if steer else "normal")
        return {"id": id}

    @tool(
        "Ask",
        Permission("relay.message", "send", "to"),
        waits=True,
        to=_RECIPIENT,
        message=_MESSAGE,
        type=Parameter(TEXT, _MESSAGE_TYPE, "question"),
    )
    async def ask(self, to: str, message: Any, type: str, timeout: float) -> Result | str:
        """Ask another agent a question, and wait for its reply."""
        return {"reply": await self.client.ask(to, type, message, timeout=timeout)}

    @tool(
        "Reply",
        Permission("relay.message", "reply"),
        question_id=Parameter(ID, "The question_id of the message that you answer."),
        message=_MESSAGE,
    )
    async def reply(self, question_id: str, message: Any) -> Result:
        """Answer a message that has a question_id. Its sender waits until you do."""
        await self.client.call("message.reply", id=question_id, payload=message)
        return {"replied": True}

    @tool("Wait", Permission("relay.message", "wait"), waits=True)
    async def wait(self, timeout: float) -> Result | str:
        """Get your next messages, or wait until a message arrives. Urgent (steer) messages come
        first. Each message is shown only once."""
        raise NotImplementedError

    @tool("ListAgents", Permission("relay.agents", "read"))
    async def list_agents(self) -> Result:
        """List your team's agents. Those that have ended have a status and a summary."""
        fields = ("name", "parent", "state", "status", "summary")
        agents = [_pick(agent, fields) for agent in await self.client.agents()]
        return {"you": self.client.name, "agents": agents}

    @tool("ContextGet", Permission("relay.context", "read", "key"), key=_KEY)
    async def context_get(self, key: str) -> Result:
        """Read a value that the whole team shares. Version 0 means that the key has no value."""
        entry = await self.client.call("context.get", key=key)
        return {"value": entry.get("value"), "version": entry.get("version")}

    @tool(
        "ContextSet",
        Permission("relay.context", "write", "key"),
        key=_KEY,
        value=Parameter(JSON, "Text, or any JSON."),
        if_version=Parameter(
            INTEGER, "Store only if the key is at this version. Use 0 for a new key.", None
        ),
    )
    async def context_set(self, key: str, value: Any, if_version: int | None) -> Result:
        """Store a value that the whole team shares."""
        try:
            entry = await self.client.call(
                "context.set", key=key, value=value, ifVersion=if_version
            )
        except Conflict as conflict:
            problem = "Nothing was stored, because the key's version is not if_version."
            raise ToolError(problem, current=conflict.data) from None
        return {"version": entry.get("version")}

    @tool(
        "ContextKeys",
        Permission("relay.context", "read"),
        prefix=Parameter(TEXT, "List only the keys that begin with this.", None),
    )
    async def context_keys(self, prefix: str | None) -> Result:
        """List the keys of the values that the team shares."""
        return {"keys": await self.client.context.keys(prefix)}

    @tool("Lock", Permission("relay.lock", "hold", "path"), waits=True, path=_PATH)
    async def lock(self, path: str, timeout: float) -> Result:
        """Lock a path and everything below it, until you call Unlock or your work ends. Other
        agents then cannot lock the path, but the lock does not stop them from writing there."""
        key = lock_key(path)

        async def acquire() -> None:
            lock = self.client.lock(path, timeout=timeout)
            self._locks[key] = lock, await lock.__aenter__()

        async with self._locking:
            if key in self._locks and self._locks[key][1].lost:
                await self.unlock(path)  # Raises LockLost, unless a late renewal has just arrived.
            if key not in self._locks:
                # Locks that are taken in one context nest, and do not wait for each other.
                await asyncio.create_task(acquire(), context=self._lock_context)
            return {"locked": path, "fence": self._locks[key][1].fence}

    @tool("Unlock", Permission("relay.lock", "hold", "path"), path=_PATH)
    async def unlock(self, path: str) -> Result:
        """Release a lock. This fails if the lock was lost while you held it."""
        if not (entry := self._locks.pop(lock_key(path), None)):
            paths = [held.path for _, held in self._locks.values()]
            raise ToolError(f"You hold no lock on {path!r}.", held=paths)

        async def release() -> None:
            await entry[0].__aexit__(None, None, None)

        await asyncio.shield(asyncio.create_task(release(), context=self._lock_context))
        return {"unlocked": path}

    @tool(
        "AddJob",
        Permission("relay.job", "add"),
        title=Parameter(TEXT, "The work, in a few words."),
        payload=Parameter(JSON, "What the agent that claims it needs: text, or any JSON.", None),
        after=Parameter(
            _list_of(ID, "a list of ids"), "Jobs that must succeed first, by id.", None
        ),
    )
    async def add_job(self, title: str, payload: Any, after: list[str] | None) -> Result:
        """Put a job on the team's board, for any agent to claim."""
        return {"id": await self.client.add_job(title, payload, after=after or ())}

    @tool("ListJobs", Permission("relay.job", "read"))
    async def list_jobs(self) -> Result:
        """List the jobs on the board, with their states and results."""
        return {"jobs": [vars(job) for job in await self.client.list_jobs()]}

    @tool("ClaimJob", Permission("relay.job", "work"), waits=True)
    async def claim_job(self, timeout: float) -> Result:
        """Take the next job from the team's board, and wait if none is ready yet. Returns null as
        the job when no work is left. You hold one job at a time: until you call FinishJob, this
        returns the same job."""
        try:
            async with asyncio.timeout(max(timeout, 1)), self._claiming:
                job = self._held_job()
                if not job or job.lost:
                    jobs = self.client.jobs()
                    job = await anext(jobs, None)  # noqa: F821
                    # The iterator is kept too, because dropping it would give the job back.
                    self._claim = (job, jobs) if job else None
        except TimeoutError:
            raise NotYet(
                "No job became ready in time. Call ClaimJob again to keep waiting."
            ) from None
        return {"job": job and _pick(job, ("id", "title", "payload", "attempt"))}

    @tool(
        "FinishJob",
        Permission("relay.job", "work"),
        status=Parameter(_one_of("success", "failure", "retry"), "How the job ended.", "success"),
        result=_RESULT,
    )
    async def finish_job(self, status: str, result: Any) -> Result:
        """End the job that you hold. A failure is final. With retry, the job is offered to the
        team again if it has attempts left."""
        if not (job := self._held_job()):
            raise ToolError("You hold no job. Call ClaimJob first.")
        try:
            await {"success": job.finish, "failure": job.fail, "retry": job.retry}[status](result)
        except ClaimLost:
            self._claim = None
            raise
        return {"finished": job.id}

    def _held_job(self) -> Job | None:
        """A job whose result the relay refused is not settled, so the model can correct that."""
        return self._claim[0] if self._claim and not self._claim[0]._claim.settled else None

    @tool(
        "PutArtifact",
        Permission("relay.artifact", "write", "name", path_action="read"),
        path=_FILE,
        name=_ARTIFACT,
    )
    async def put_artifact(self, path: str, name: str) -> Result:
        """Share one file of up to 2 GiB with the other agents and the user, under a name."""
        async with asyncio.timeout(self._longest_timeout):
            return {"size": await self.client._move_artifact("put", name, path)}

    @tool(
        "GetArtifact",
        Permission("relay.artifact", "read", "name", path_action="write"),
        waits=True,
        name=_ARTIFACT,
        path=_FILE,
    )
    async def get_artifact(self, name: str, path: str, timeout: float) -> Result:
        """Fetch a file that an agent shared with PutArtifact, and write it to a path in your
        sandbox. Waits if the artifact does not exist yet."""
        async with asyncio.timeout(timeout + self._longest_timeout):
            return {"size": await self.client._move_artifact("get", name, path, timeout)}

    @tool(
        "Complete",
        None,  # The supervisor's own agents end with their answer.
        status=Parameter(_one_of("success", "failure"), "How your work ended.", "success"),
        summary=Parameter(TEXT, "What happened, in a few lines.", ""),
        result=_RESULT,
    )
    async def complete(self, status: str, summary: str, result: Any) -> Result:
        """Record your result when all your work is done. The result cannot be changed later. This
        releases your locks and your job, and nobody can ask you anything afterwards."""
        await self.client.complete(status, summary, result)
        self._locks, self._claim = {}, None
        try:
            first = (await self.client.wait_for(str(self.client.name), timeout=0)).status
        except TimeoutError:  # The agent has a check, which runs once the agent has exited.
            return {"completed": False, "next": "Stop now. Your work is checked once you exit."}
        if first != status:
            raise ToolError(f"You had already ended, and that status stands: {first}.")
        return {"completed": True}


def _pick(record: object, fields: tuple[str, ...]) -> Result:
    return {name: getattr(record, name) for name in fields}


TASK_PERMISSION = Permission("agent.task", "start", "subagent_type")
_TASK_DESCRIPTION = """\
Hand a piece of work to a sub-agent, and get its result. The sub-agent gets your prompt and a \
copy of your files, but cannot see this conversation. Its changes are merged into your files \
before its result comes back. Several calls in one turn run at the same time."""
_TASK_PARAMETERS = {
    "description": Parameter(TEXT, "The work, in a few words.", ""),
    "prompt": Parameter(TEXT, "Everything the sub-agent must know, and what it should report."),
    "subagent_type": Parameter(
        TEXT,
        "A listed type, or a new name if you give system_prompt or tools. "
        "Without a type, the sub-agent has your model and tools.",
        None,
    ),
    "system_prompt": Parameter(TEXT, "Replaces the system prompt of the type.", None),
    "tools": Parameter(
        _list_of(TEXT, "a list of names"),
        "Replaces the tools of the type. You can name only tools that you have.",
        None,
    ),
    "resume": Parameter(
        TEXT,
        "The name of one of your finished sub-agents. That sub-agent continues its conversation "
        "with your prompt as a follow-up, and gets your current files.",
        None,
    ),
}
_BACKGROUND = Parameter(BOOLEAN, "Return at once. The result comes later, as a message.", False)
_MAX_PROMPT_SHOWN = 300


class DescribedType(Protocol):
    """A type of sub-agent, as far as Task's description shows it."""

    @property
    def description(self) -> str | None: ...
    @property
    def system_prompt(self) -> str | None: ...


def task_definition(types: Mapping[str, DescribedType], *, background: bool = False) -> Definition:
    """The tool Task, which the supervisor runs. Its description lists `types`."""
    listed = []
    for name, kind in types.items():
        purpose = kind.description or (kind.system_prompt or "no description")[:_MAX_PROMPT_SHOWN]
        listed.append(f"- {name}: {purpose}")
    description = "\n".join([_TASK_DESCRIPTION, *(["Types:", *listed] if listed else [])])
    extra = {"background": _BACKGROUND} if background else {}
    return Definition("Task", description, {**_TASK_PARAMETERS, **extra})

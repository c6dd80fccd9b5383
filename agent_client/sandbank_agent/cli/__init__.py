"""`sandbank-agent`: the client for shells, and for models that have one."""

from __future__ import annotations

import argparse
import os
import re
import sys
from contextlib import suppress
from functools import partial

from .. import wire
from ..client import AsyncClient
from ..errors import (
    ClaimLost,
    ConfigError,
    InvalidPayload,
    LockLost,
    RelayError,
    SandbankError,
    TooLarge,
)
from ..transport.config import Config
from ..transport.core import MAX_REQUEST
from ..waiting import block, run_blocking

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any

    from ..jobs import Job
    from .program import Program

    Command = Callable[[AsyncClient, argparse.Namespace], Awaitable[int | None]]

USAGE = """\
usage: sandbank-agent COMMAND ...

  send TO TYPE [PAYLOAD] [--steer] [--no-strict]   send a message
  broadcast TYPE [PAYLOAD] [--steer]               send a message to everyone else
  recv [--wait SECONDS] [--limit N]                print messages; the next recv acknowledges them
  ask TO TYPE [PAYLOAD] [--timeout SECONDS]        send a question, and print the reply
  reply ID [PAYLOAD]                               answer a message that has "ask": true
  task TYPE PROMPT [--timeout SECONDS]             run a sub-agent, and print its result
  lock PATH [--timeout SECONDS] -- COMMAND ...     run a command while holding a path
  job add TITLE [PAYLOAD] [--after ID]...          put a job on the board, and print its id
  job list                                         print every job
  job run -- COMMAND ...                           run a command once for each job
  artifact put PATH NAME                           hand a file to the other agents and the user
  artifact get NAME PATH [--wait SECONDS]          fetch a file that an agent has put
  context get KEY                                  print a shared value, or null
  context set KEY VALUE                            store a shared value
  context delete KEY                               remove a shared value
  context keys [PREFIX]                            print the keys of the shared values
  agents                                           list the team
  complete [STATUS [SUMMARY]] [--result VALUE]     record this agent's result
  mcp                                              run an MCP server (needs the `mcp` extra)
  hook                                             deliver messages to Claude Code, as a hook

A PAYLOAD or VALUE is sent as JSON if it is valid JSON, and as a string otherwise. Use - to read
it from standard input. `job run` gives the command each job's payload on standard input, and
records the command's output as the job's result.

The SANDBANK_* variables give the relay's address and this agent's name and token. TRACEPARENT and
TRACESTATE, if set, are sent with each message.

Run `sandbank-agent COMMAND --help` to see a command's options.
"""

# What a terminal acts on: control characters, and the marks that reorder a line.
_CONTROLS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_BROKEN_PIPE, _INTERRUPTED = 141, 130  # what a shell reports for those signals
_LOST, _TIMED_OUT = 75, 124  # as in sysexits.h, and as timeout(1) has it
_OUTPUT_IN_ERROR = 3000  # bytes from the end of a failed job's output
_GROUPS = ("artifact", "context", "job")


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        rest = words[1:] if words and words[0] in (*_GROUPS, *_SERVICES) else words
        if rest in (["-h"], ["--help"], ["help"]):
            _print(USAGE.rstrip())
            return 0
        if words and words[0] in _SERVICES:
            return _SERVICES[words[0]](words[1:])
        return run_blocking(_run(*_parse(words))) or 0
    except (SandbankError, TimeoutError) as error:
        _print_error(error)
        return {ConfigError: 2, LockLost: _LOST, TimeoutError: _TIMED_OUT}.get(type(error), 1)
    except OSError as error:  # from printing; keep the interpreter from trying again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _BROKEN_PIPE
        print(f"sandbank-agent: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _mcp(words: list[str]) -> int:
    if words:
        raise ConfigError("mcp takes no arguments: the SANDBANK_* variables say who you are")
    try:
        from ..mcp.server import serve
    except ImportError as error:
        raise ConfigError(
            f"mcp needs Python 3.11 and the extra `mcp` ({error}): run pip install '.[mcp]' in a "
            "clone of Sandbank, or pip install './agent_client[mcp]' for the client alone"
        ) from None
    serve()
    return 0


def _hook(words: list[str]) -> int:
    from .hook import run

    try:
        if words:
            raise ConfigError("hook takes no arguments: the event comes on standard input")
        run_blocking(run(sys.stdin.buffer.read(), _print))
    except SandbankError as error:
        _print_error(error)
        return 1  # with 2, Claude Code would never stop
    return 0


_SERVICES = {"mcp": _mcp, "hook": _hook}


async def _run(command: Command, args: argparse.Namespace) -> int | None:
    config = Config(transport="http", retry_for=args.retry_for, lease=args.lease)
    config.loads = wire.loads_exactly
    async with AsyncClient(config, block) as agent:
        return await command(agent, args)


async def _send(agent: AsyncClient, args: argparse.Namespace) -> None:
    payload = read_value(args.payload, args.raw)
    await agent.send(args.to, args.type, payload, priority=args.priority, strict=args.strict)
    _print("OK")


async def _broadcast(agent: AsyncClient, args: argparse.Namespace) -> None:
    payload = read_value(args.payload, args.raw)
    if skipped := await agent.broadcast(args.type, payload, priority=args.priority):
        print(_escape_controls(f"passed over, inbox full: {', '.join(skipped)}"), file=sys.stderr)
    _print("OK")


async def _recv(agent: AsyncClient, args: argparse.Namespace) -> None:
    """The script handles the mail after this command has exited, so the relay keeps it meanwhile.

    Leaving the client gives the messages back if they could not be printed.
    """
    await agent.call("message.keep", ids=[])  # Acknowledges what the last `recv` printed.
    messages = await agent.recv(wait=args.wait, limit=args.limit, auto_ack=False)
    _show([message.payload if args.raw else message._wire for message in messages], args.raw)
    if ids := agent._inbox.release(messages):
        await agent.call("message.keep", ids=ids)


async def _ask(agent: AsyncClient, args: argparse.Namespace) -> None:
    payload = read_value(args.payload, args.raw)
    reply = await agent.ask(
        args.to, args.type, payload, priority=args.priority, timeout=args.timeout
    )
    _show([reply] if args.raw else reply, args.raw)


async def _put_artifact(agent: AsyncClient, args: argparse.Namespace) -> None:
    await agent.put_artifact(args.path, args.name)


async def _get_artifact(agent: AsyncClient, args: argparse.Namespace) -> None:
    await agent.get_artifact(args.name, args.path, wait=args.wait)


async def _task(agent: AsyncClient, args: argparse.Namespace) -> int:
    ended = await agent.task(
        read_value(args.prompt, raw=True),
        args.type,
        description=args.description,
        key=args.key,
        resume=args.resume,
        system_prompt=args.system_prompt,
        tools=None if args.tools is None else args.tools.replace(",", " ").split(),
        timeout=args.timeout,
    )
    _show([ended["result"]] if args.raw else ended, args.raw)
    if args.raw and "conflicts" in ended:
        _print_error(ended["changes"])
    if "error" in ended:
        _print_error(f"{ended['subagent']} failed: {ended['error']}")
    return int("error" in ended)


async def _reply(agent: AsyncClient, args: argparse.Namespace) -> None:
    await agent.call("message.reply", id=args.id, payload=read_value(args.payload, args.raw))
    _print("OK")


async def _lock(agent: AsyncClient, args: argparse.Namespace) -> int:
    from .lock import run_locked
    from .program import require_program

    require_program(args.program[0])
    return await run_locked(agent, args.path, args.timeout, args.program)


async def _add_job(agent: AsyncClient, args: argparse.Namespace) -> None:
    payload = read_value(args.payload, args.raw)
    _print(await agent.add_job(args.title, payload, after=args.after, max_attempts=args.attempts))


async def _list_jobs(agent: AsyncClient, args: argparse.Namespace) -> None:
    jobs = await agent._job_rows()
    _show([f"{j['id']} {j['state']} {j['title']}" for j in jobs] if args.raw else jobs, args.raw)


async def _run_jobs(agent: AsyncClient, args: argparse.Namespace) -> int:
    from .program import Program, require_program

    require_program(args.program[0])
    async for job in agent.jobs():
        about = {"SANDBANK_JOB_ID": job.id, "SANDBANK_JOB_ATTEMPT": str(job.attempt)}
        program = Program(args.program, SANDBANK_JOB_TITLE=job.title.replace("\0", ""), **about)
        await _run_job(job, program, args.raw)
        if program.stopped_by:
            return 128 + program.stopped_by
    return 0


async def _run_job(job: Job, program: Program, raw: bool) -> None:
    """The program's output becomes the job's result, or else goes to standard error."""
    from shutil import copyfileobj
    from tempfile import TemporaryFile

    with TemporaryFile() as stdin, TemporaryFile() as stdout:
        is_text = raw and isinstance(job.payload, str)
        stdin.write(job.payload.encode(errors="replace") if is_text else wire.dumps(job.payload))
        stdin.seek(0)
        status = program.run(lambda: job.lost, stdin, stdout)

        def output(start: int = 0) -> str:
            stdout.seek(max(start, 0))
            return stdout.read().decode(errors="replace").removesuffix("\n")

        size = stdout.seek(0, os.SEEK_END)
        if status:
            problem = f"{program.name} ended with status {status}"
        elif size >= MAX_REQUEST:
            problem = f"the output is over {MAX_REQUEST:,} bytes: use a file"
        else:
            try:
                await job.finish(_parsed(output() or None, raw))
                return
            except (ClaimLost, RelayError) as error:
                problem = f"its result was not accepted: {error}"

        stdout.seek(0)
        copyfileobj(stdout, sys.stderr.buffer)
        _print_error(f"{job!r}: {problem}")
        error_text = f"{problem}\n{output(size - _OUTPUT_IN_ERROR)}".rstrip()
    with suppress(ClaimLost):
        await (job.retry(error_text) if status else job.fail({"error": error_text}))


async def _get(agent: AsyncClient, args: argparse.Namespace) -> None:
    value = await agent.context.get(args.key)
    _show([value] if args.raw else value, args.raw)


async def _set(agent: AsyncClient, args: argparse.Namespace) -> None:
    await agent.context.set(args.key, read_value(args.value, args.raw))
    _print("OK")


async def _delete(agent: AsyncClient, args: argparse.Namespace) -> None:
    await agent.context.delete(args.key)
    _print("OK")


async def _keys(agent: AsyncClient, args: argparse.Namespace) -> None:
    _show(await agent.context.keys(args.prefix), args.raw)


async def _agents(agent: AsyncClient, args: argparse.Namespace) -> None:
    agents = (await agent.call("session.agents"))["agents"]
    _show([entry["name"] for entry in agents] if args.raw else agents, args.raw)


async def _complete(agent: AsyncClient, args: argparse.Namespace) -> None:
    status, summary = args.status_option or args.status, args.summary_option or args.summary
    await agent.complete(status or "success", summary or "", read_value(args.result, args.raw))
    _print("OK")


#: Each command's function and its words; a word that ends in ? may be left out.
_COMMANDS: dict[str, tuple[Command, str]] = {
    "send": (_send, "to type payload?"),
    "broadcast": (_broadcast, "type payload?"),
    "recv": (_recv, ""),
    "ask": (_ask, "to type payload?"),
    "task": (_task, "type prompt"),
    "reply": (_reply, "id payload?"),
    "lock": (_lock, "path"),
    "job add": (_add_job, "title payload?"),
    "job list": (_list_jobs, ""),
    "job run": (_run_jobs, ""),
    "artifact put": (_put_artifact, "path name"),
    "artifact get": (_get_artifact, "name path"),
    "context get": (_get, "key"),
    "context set": (_set, "key value"),
    "context delete": (_delete, "key"),
    "context keys": (_keys, "prefix?"),
    "agents": (_agents, ""),
    "complete": (_complete, "status? summary?"),
}
_WORDS = dict.fromkeys(("payload", "value"), "JSON or text; use - to read standard input")


def _parse(words: list[str]) -> tuple[Command, argparse.Namespace]:
    """Builds a parser for the one command that was asked for, which starts quicker."""
    length = 2 if words and words[0] in _GROUPS else 1
    name = " ".join(words[:length])
    if name not in _COMMANDS:
        problem = f"no such command: {name}" if name else "give a command"
        raise ConfigError(f"{problem}\n\n{USAGE.rstrip()}")
    command, positionals = _COMMANDS[name]
    # Without a width argparse imports shutil to find one.
    formatter = partial(argparse.HelpFormatter, width=100)
    row = next(line for line in USAGE.splitlines() if line.startswith(f"  {name} "))
    synopsis, _, purpose = row.strip().rpartition("  ")
    parser = argparse.ArgumentParser(
        f"sandbank-agent {name}",
        f"sandbank-agent {synopsis.rstrip()}",
        purpose,
        formatter_class=formatter,
    )
    parser._negative_number_matcher = re.compile(r"-\d")  # else -1e3 would be an option
    add = parser.add_argument
    for word in positionals.split():
        dest = word.rstrip("?")
        add(dest, metavar=dest.upper(), nargs=None if word == dest else "?", help=_WORDS.get(dest))
    if command in (_send, _broadcast, _ask):
        steer: dict[str, Any] = {"dest": "priority", "const": "steer", "default": "normal"}
        add("--steer", action="store_const", help="deliver ahead of normal messages", **steer)
    if command is _send:
        stray = "if no agent has that name, send to the orchestrator instead of failing"
        add("--no-strict", dest="strict", action="store_false", help=stray)
    if command is _recv:
        add(
            "--wait",
            type=float,
            default=0,
            metavar="SECONDS",
            help="how long to wait for a message (default: 0)",
        )
        add(
            "--limit",
            type=int,
            default=100,
            metavar="N",
            help="the most messages to print (default: 100)",
        )
    if command is _task:
        add("--description", default="", metavar="TEXT", help="the work, in a few words")
        add("--key", metavar="TEXT", help="a later call with this key gets the same Task")
        add("--resume", metavar="NAME", help="send PROMPT to this finished sub-agent")
        add("--system-prompt", metavar="TEXT", help="replace the sub-agent type's system prompt")
        add("--tools", metavar="A,B", help="replace the sub-agent type's tools")
    if command in (_ask, _task, _lock):
        add("--timeout", type=float, metavar="SECONDS", help="how long to wait (default: no limit)")
    if command is _get_artifact:
        add(
            "--wait",
            type=float,
            default=0,
            metavar="SECONDS",
            help="how long to wait for the file (default: 0)",
        )
    if command is _add_job:
        add(
            "--after",
            action="append",
            default=[],
            metavar="ID",
            help="a job that must succeed first",
        )
        add(
            "--max-attempts",
            dest="attempts",
            type=int,
            default=3,
            metavar="N",
            help="how many times to try the job (default: 3)",
        )
    if command is _complete:
        add(
            "--status",
            dest="status_option",
            metavar="STATUS",
            help="success (the default), failure or another word",
        )
        add("--summary", dest="summary_option", metavar="TEXT", help="what happened")
        add("--result", metavar="VALUE", help="the result, as JSON or text")
    add("--raw", action="store_true", help="read and print plain text instead of JSON")
    add(
        "--retry-for",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to retry if the relay is unreachable (default: 60)",
    )
    rest = words[length:]
    if command in (_lock, _run_jobs):
        cut = rest.index("--") if "--" in rest else len(rest)
        rest, program = rest[:cut], rest[cut + 1 :]
        if not (program or {"-h", "--help"} & set(rest)):
            raise ConfigError(f"{name} needs a command to run: end with -- COMMAND")
        parser.set_defaults(program=program)
        add(
            "--lease",
            type=float,
            metavar="SECONDS",
            help="how long the lock or claim remains after a crash (default: 30)",
        )
    parser.set_defaults(lease=30.0)
    # Options may stand between the words, but that way of parsing mishandles `--`.
    return command, (parser.parse_args if "--" in rest else parser.parse_intermixed_args)(rest)


def read_value(text: str | None, raw: bool) -> Any:
    """The value of a command-line argument: JSON, or else a string. `-` reads standard input."""
    return _parsed(_standard_input() if text == "-" else text, raw)


def _parsed(text: str | None, raw: bool) -> Any:
    if text is None or raw:
        return text
    try:
        return wire.loads_exactly(text)
    except (ValueError, RecursionError):
        return text


def _standard_input() -> str:
    data = sys.stdin.buffer.read(MAX_REQUEST + 1)
    if len(data) > MAX_REQUEST:
        raise TooLarge(f"standard input is over {MAX_REQUEST:,} bytes: send it in parts")
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidPayload(
            f"standard input is not UTF-8 at byte {error.start}: pass it through iconv or base64"
        ) from None


def _show(value: Any, raw: bool) -> None:
    """Prints JSON; or, if `raw`, each item of a list on a line, strings as they are."""
    if not raw:
        # The escapes are also JSON's, so the value does not change.
        _print(_escape_controls(wire.dumps(value).decode()))
        return
    for item in value:
        text = item if isinstance(item, str) else wire.dumps(item).decode()
        _print(_escape_controls(text) if sys.stdout.isatty() else text)


def _print_error(problem: object) -> None:
    print(f"sandbank-agent: {_escape_controls(str(problem))}", file=sys.stderr)


def _escape_controls(text: str) -> str:
    return re.sub(_CONTROLS, lambda match: f"\\u{ord(match[0]):04x}", text)


def _print(text: str) -> None:
    line = text if text.endswith("\n") else text + "\n"
    sys.stdout.buffer.write(line.encode("utf-8", "backslashreplace"))
    sys.stdout.buffer.flush()

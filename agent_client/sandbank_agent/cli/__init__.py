"""`sandbank-agent`: the client as a command, for shell scripts and for models that use a shell.

Scripts run this command in loops, so it imports as little as it can.
"""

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

    Handler = Callable[[AsyncClient, argparse.Namespace], Awaitable[int | None]]
    Option = tuple[str, dict[str, Any]]

_ABOUT_VALUES = """\
A PAYLOAD or VALUE is sent as JSON if it is valid JSON, and as a string otherwise. Use - to read
it from standard input."""
_ABOUT_VARIABLES = """\
The SANDBANK_* variables give the relay's address and this agent's name and token. TRACEPARENT and
TRACESTATE, if set, are sent with each message.

Run `sandbank-agent COMMAND --help` to see a command's options."""

# Characters that could control a terminal, or reorder a line.
_CONTROLS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_BROKEN_PIPE, _INTERRUPTED = 141, 130  # The exit statuses that a shell reports for these signals.
_LOST, _TIMED_OUT = 75, 124  # EX_TEMPFAIL from sysexits.h, and the status of timeout(1).
_OUTPUT_IN_ERROR = 3000  # Bytes from the end of a failed job's output.
_GROUPS = ("artifact", "context", "job")


class Command:
    """A subcommand, such as `send`. Its handler's docstring is its `--help`."""

    def __init__(self, synopsis: str, options: tuple[Option, ...], handler: Handler) -> None:
        self.synopsis, self.options, self.handler = synopsis, options, handler
        self.description = handler.__doc__ or ""
        words = re.split(r" \[?--", synopsis)[0].split()
        self.name = " ".join(filter(str.islower, words))
        self.arguments = list(filter(str.isupper, words))


COMMANDS: dict[str, Command] = {}


def _command(synopsis: str, *options: Option) -> Callable[[Handler], Handler]:
    """Registers a subcommand. Its name and its positional arguments are read from `synopsis`."""

    def register(handler: Handler) -> Handler:
        command = Command(synopsis, options, handler)
        COMMANDS[command.name] = command
        return handler

    return register


def _option(spelling: str, help: str, **settings: Any) -> Option:
    """Declares an option such as `--wait SECONDS`. The `settings` are those of `add_argument`."""
    flag, _, metavar = spelling.partition(" ")
    if metavar:
        settings["metavar"] = metavar
    if metavar in ("SECONDS", "N"):
        settings["type"] = float if metavar == "SECONDS" else int
    return flag, {"help": help, **settings}


COMMON_OPTIONS = (
    _option("--raw", "Read and print plain text instead of JSON.", action="store_true"),
    _option(
        "--retry-for SECONDS",
        "How long to retry if the relay is unreachable (default: 60).",
        default=60,
    ),
)
_STEER = _option(
    "--steer",
    "Deliver the message ahead of normal messages.",
    dest="priority",
    action="store_const",
    const="steer",
    default="normal",
)
_TIMEOUT = _option("--timeout SECONDS", "How long to wait (default: no limit).")
_LEASE = _option(
    "--lease SECONDS", "How long the lock or claim remains after a crash (default: 30)."
)


def usage() -> str:
    rows = {each.synopsis: each.description.partition("\n")[0] for each in COMMANDS.values()}
    rows["mcp"] = "Run an MCP server (needs the `mcp` extra)."
    rows["hook"] = "Deliver messages to Claude Code, as a hook."
    listing = "\n".join(f"  {synopsis:<48} {summary}" for synopsis, summary in rows.items())
    return (
        f"usage: sandbank-agent COMMAND ...\n\n{listing}\n\n{_ABOUT_VALUES}\n\n{_ABOUT_VARIABLES}"
    )


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        rest = words[1:] if words and words[0] in (*_GROUPS, *_SERVICES) else words
        if rest in (["-h"], ["--help"], ["help"]):
            _print(usage())
            return 0
        if words and words[0] in _SERVICES:
            return _SERVICES[words[0]](words[1:])
        return run_blocking(_run(*_parse(words))) or 0
    except (SandbankError, TimeoutError) as error:
        _print_error(error)
        return {ConfigError: 2, LockLost: _LOST, TimeoutError: _TIMED_OUT}.get(type(error), 1)
    except OSError as error:
        # If printing has failed, Python must not try to flush the output again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _BROKEN_PIPE
        print(f"sandbank-agent: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _mcp(words: list[str]) -> int:
    if words:
        raise ConfigError("mcp takes no arguments. It reads the SANDBANK_* variables.")
    try:
        from ..mcp.server import serve
    except ImportError as error:
        from ..extras import install_command

        raise ConfigError(
            f"mcp needs Python 3.11 and the extra `mcp` ({error}): {install_command('mcp')}"
        ) from None
    serve()
    return 0


def _hook(words: list[str]) -> int:
    from .hook import run

    try:
        if words:
            raise ConfigError("hook takes no arguments. It reads an event from standard input.")
        run_blocking(run(sys.stdin.buffer.read(), _print))
    except SandbankError as error:
        _print_error(error)
        return 1  # Status 2 would tell Claude Code not to stop, and it would never end.
    return 0


_SERVICES = {"mcp": _mcp, "hook": _hook}


def _parse(words: list[str]) -> tuple[Handler, argparse.Namespace]:
    """Builds a parser only for the command that was asked for, which is quicker than for all."""
    length = 2 if words and words[0] in _GROUPS else 1
    name, rest = " ".join(words[:length]), words[length:]
    if name not in COMMANDS:
        problem = f"no such command: {name}" if name else "give a command"
        raise ConfigError(f"{problem}\n\n{usage()}")
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(
        f"sandbank-agent {name}",
        f"sandbank-agent {command.synopsis}",
        command.description,
        _ABOUT_VALUES if re.search("PAYLOAD|VALUE", command.synopsis) else None,
        # Without a width, argparse imports shutil to find the terminal's.
        formatter_class=partial(argparse.HelpFormatter, width=100),
    )
    parser._negative_number_matcher = re.compile(r"-\d")  # Otherwise -1e3 would be an option.
    for word in command.arguments:
        metavar, nargs = word.strip("[]"), "?" if word.startswith("[") else None
        parser.add_argument(metavar.lower(), metavar=metavar, nargs=nargs, help=argparse.SUPPRESS)
    for flag, settings in (*command.options, *COMMON_OPTIONS):
        parser.add_argument(flag, **settings)
    if "-- COMMAND" in command.synopsis:
        cut = rest.index("--") if "--" in rest else len(rest)
        rest, program = rest[:cut], rest[cut + 1 :]
        if not (program or {"-h", "--help"} & set(rest)):
            raise ConfigError(f"{name} needs a command to run: end with -- COMMAND")
        parser.set_defaults(program=program)
    parser.set_defaults(lease=30.0)
    # `parse_intermixed_args` allows options between the arguments, but mishandles `--`.
    parse = parser.parse_args if "--" in rest else parser.parse_intermixed_args
    return command.handler, parse(rest)


async def _run(handler: Handler, args: argparse.Namespace) -> int | None:
    config = Config(transport="http", retry_for=args.retry_for, lease=args.lease)
    config.loads = wire.loads_exactly
    async with AsyncClient(config, block) as agent:
        return await handler(agent, args)


@_command(
    "send TO TYPE [PAYLOAD] [--steer] [--no-strict]",
    _STEER,
    _option(
        "--no-strict",
        "If no agent is named TO, send to the orchestrator instead of failing.",
        dest="strict",
        action="store_false",
    ),
)
async def _send(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Send a message.

    TO is an agent's name, or orchestrator. TYPE is a label that you choose, such as review.
    """
    payload = read_value(args.payload, args.raw)
    await agent.send(args.to, args.type, payload, priority=args.priority, strict=args.strict)
    _print("OK")


@_command("broadcast TYPE [PAYLOAD] [--steer]", _STEER)
async def _broadcast(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Send a message to everyone else."""
    payload = read_value(args.payload, args.raw)
    if skipped := await agent.broadcast(args.type, payload, priority=args.priority):
        _print_error(
            f"these agents did not get it, because their inbox is full: {', '.join(skipped)}"
        )
    _print("OK")


@_command(
    "recv [--wait SECONDS] [--limit N]",
    _option("--wait SECONDS", "How long to wait for a message (default: 0).", default=0),
    _option("--limit N", "The most messages to print (default: 100).", default=100),
)
async def _recv(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Print this agent's new messages.

    The messages count as handled once this agent calls recv again, or succeeds. If the agent is
    restarted before that, it gets them again.
    """
    # The script handles the messages after this process has exited, so the relay must keep them
    # until then. If they cannot be printed, closing the client returns them to the inbox.
    await agent.call("message.keep", ids=[])  # Acknowledges what the last `recv` printed.
    messages = await agent.recv(wait=args.wait, limit=args.limit, auto_ack=False)
    _show([message.payload if args.raw else message._wire for message in messages], args.raw)
    if ids := agent._inbox.release(messages):
        await agent.call("message.keep", ids=ids)


@_command("ask TO TYPE [PAYLOAD] [--timeout SECONDS]", _STEER, _TIMEOUT)
async def _ask(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Send a question, and print the reply."""
    payload = read_value(args.payload, args.raw)
    reply = await agent.ask(
        args.to, args.type, payload, priority=args.priority, timeout=args.timeout
    )
    _show([reply] if args.raw else reply, args.raw)


@_command("reply ID [PAYLOAD]")
async def _reply(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Answer a question.

    ID is the id of a message that recv printed with "ask": true.
    """
    await agent.call("message.reply", id=args.id, payload=read_value(args.payload, args.raw))
    _print("OK")


@_command(
    "task TYPE PROMPT [--timeout SECONDS]",
    _option("--description TEXT", "The work, in a few words.", default=""),
    _option("--key TEXT", "A later call with this key gets the same sub-agent's result."),
    _option("--resume NAME", "Send PROMPT to this finished sub-agent, as a follow-up."),
    _option("--system-prompt TEXT", "Replace the sub-agent type's system prompt."),
    _option("--tools A,B", "Replace the sub-agent type's tools."),
    _TIMEOUT,
)
async def _task(agent: AsyncClient, args: argparse.Namespace) -> int:
    """Run a sub-agent, and print its result.

    TYPE is one of the team's types of sub-agent. Exits with 1 if the sub-agent fails.
    """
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


@_command("lock PATH [--timeout SECONDS] -- COMMAND ...", _TIMEOUT, _LEASE)
async def _lock(agent: AsyncClient, args: argparse.Namespace) -> int:
    """Run a command while holding a lock.

    The lock covers PATH and everything below it. Exits with the command's status.
    """
    from .lock import run_locked
    from .program import require_program

    require_program(args.program[0])
    return await run_locked(agent, args.path, args.timeout, args.program)


@_command(
    "job add TITLE [PAYLOAD] [--after ID]...",
    _option("--after ID", "A job that must succeed first.", action="append", default=[]),
    _option("--max-attempts N", "How many times to try the job (default: 3).", default=3),
)
async def _add_job(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Put a job on the board, and print its id."""
    payload = read_value(args.payload, args.raw)
    _print(
        await agent.add_job(args.title, payload, after=args.after, max_attempts=args.max_attempts)
    )


@_command("job list")
async def _list_jobs(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Print every job."""
    jobs = await agent._job_rows()
    _show([f"{j['id']} {j['state']} {j['title']}" for j in jobs] if args.raw else jobs, args.raw)


@_command("job run -- COMMAND ...", _LEASE)
async def _run_jobs(agent: AsyncClient, args: argparse.Namespace) -> int:
    """Run a command once for each job.

    The command gets the job's payload on standard input, and its output becomes the job's result.
    Exits when no job is open.
    """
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
    """Records the program's output as the job's result. A failure's goes to standard error."""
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


@_command("artifact put PATH NAME")
async def _put_artifact(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Share a file with the other agents and the user."""
    await agent.put_artifact(args.path, args.name)


@_command(
    "artifact get NAME PATH [--wait SECONDS]",
    _option("--wait SECONDS", "How long to wait for the file (default: 0).", default=0),
)
async def _get_artifact(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Fetch a file that an agent has shared."""
    await agent.get_artifact(args.name, args.path, wait=args.wait)


@_command("context get KEY")
async def _get(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Print a shared value, or null."""
    value = await agent.context.get(args.key)
    _show([value] if args.raw else value, args.raw)


@_command("context set KEY VALUE")
async def _set(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Store a shared value."""
    await agent.context.set(args.key, read_value(args.value, args.raw))
    _print("OK")


@_command("context delete KEY")
async def _delete(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Remove a shared value."""
    await agent.context.delete(args.key)
    _print("OK")


@_command("context keys [PREFIX]")
async def _keys(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Print the keys of the shared values."""
    _show(await agent.context.keys(args.prefix), args.raw)


@_command("agents")
async def _agents(agent: AsyncClient, args: argparse.Namespace) -> None:
    """List the team's agents."""
    agents = (await agent.call("session.agents"))["agents"]
    _show([entry["name"] for entry in agents] if args.raw else agents, args.raw)


@_command(
    "complete [STATUS [SUMMARY]] [--result VALUE]",
    _option("--status STATUS", "Another way to give STATUS.", dest="status_option"),
    _option("--summary TEXT", "Another way to give SUMMARY.", dest="summary_option"),
    _option("--result VALUE", "The result, as JSON or text."),
)
async def _complete(agent: AsyncClient, args: argparse.Namespace) -> None:
    """Record this agent's result.

    STATUS is success by default, and any word other than success or cancelled counts as a failure.
    SUMMARY says what happened. The result cannot be changed later.
    """
    status, summary = args.status_option or args.status, args.summary_option or args.summary
    await agent.complete(status or "success", summary or "", read_value(args.result, args.raw))
    _print("OK")


def read_value(text: str | None, raw: bool) -> Any:
    """Parses an argument as JSON, or else returns it as a string. `-` reads standard input."""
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
    """Prints `value` as JSON. With `raw`, prints each item of it on a line, strings unquoted."""
    if not raw:
        # The escapes are valid in JSON, so the value does not change.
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

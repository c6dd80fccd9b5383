"""The Bash tool."""

import asyncio
import contextlib
import time
from importlib.resources import files
from secrets import token_hex

from pydantic import Field

from ...policy import Need
from ...sandboxes import SandboxError
from ...waiting import cancel_and_wait
from .executor import CLEANUP_TIMEOUT, Capture, Executor
from .tool import Call, Parameters, Result, Tool, ToolError

MAX_TIMEOUT_MS = 600_000
KILLED = 137
SHELL = files(__package__).joinpath("shell.bash").read_text("utf-8")
# Kills a whole process tree. Killing the process group would miss children that have started
# groups of their own, as `timeout` does.
KILL_TREE = r"""
end() {
  kill -STOP "$1" || return
  for child in $(cat /proc/"$1"/task/*/children || pgrep -P "$1"); do end "$child"; done
  kill -KILL -"$1" || kill -KILL "$1"
}
read -r pid <"$1" && end "$pid"
true
"""


class BashInput(Parameters):
    command: str = Field(description="The command to run, in bash syntax.")
    timeout: int | None = Field(None, gt=0, description="Milliseconds until the command is killed.")
    description: str | None = Field(None, description="What the command does, in a few words.")


def _longest_timeout(call: Call) -> float:
    return call.options.timeout or MAX_TIMEOUT_MS / 1000


def _describe_timeouts(call: Call) -> str:
    default, longest = round(call.timeout * 1000), round(_longest_timeout(call) * 1000)
    return f"`timeout` is {default} ms by default, and at most {longest} ms."


async def bash(args: BashInput, call: Call) -> Result:
    if "\0" in args.command:
        raise ToolError("A command cannot contain a NUL character. Use printf '\\0' to make one.")
    for blocked in call.options.blocked_commands:
        if blocked in args.command:
            raise ToolError(f"Commands that contain {blocked!r} are blocked.")
    longest = _longest_timeout(call)
    seconds = min(args.timeout / 1000, longest) if args.timeout else call.timeout
    executor, out, err, began = call.executor, Capture(), Capture(), time.monotonic()

    def result(exit_code: int = KILLED, interrupted: bool = True) -> Result:
        return {
            "stdout": out.text(),
            "stderr": err.text(),
            "exit_code": exit_code,
            "interrupted": interrupted,
            "duration_ms": round((time.monotonic() - began) * 1000),
        }

    call.partial_result = result
    state = await executor.temp_folder()
    pid_file = f"{state}/{token_hex(8)}.pid"
    argv = ["bash", "-c", SHELL, "bash", state, pid_file, executor.folder]
    if executor.streams:  # An argument is limited to 128 kB, and others can read it.
        work = executor.run(argv, out, err, stdin=args.command.encode())
    else:
        work = executor.run([*argv, args.command], out, err, timeout=seconds)
    running = asyncio.create_task(work)
    try:
        await asyncio.wait([running], timeout=seconds if executor.streams else None)
    finally:
        if unfinished := not running.done():
            await asyncio.shield(_kill(running, executor, pid_file))
    if unfinished or isinstance(running.exception(), TimeoutError):
        advice = (
            "That is the longest allowed." if seconds >= longest else "You can raise `timeout`."
        )
        background = "For longer work, start it with `cmd >log 2>&1 &` and read the log later."
        err.add(f"\nKilled after {seconds:g} s. {advice} {background}".encode())
        return result()
    return result(running.result(), interrupted=False)


async def _kill(running: asyncio.Task[int], executor: Executor, pid_file: str) -> None:
    with contextlib.suppress(SandboxError, TimeoutError):
        await asyncio.wait_for(executor.script(KILL_TREE, pid_file), CLEANUP_TIMEOUT)
    await cancel_and_wait(running)


async def _needs(args: BashInput, executor: Executor) -> list[Need]:
    return [Need(kind="sandbox.shell", action="exec")]


BASH = Tool(
    "Bash",
    "Run a bash command in the sandbox. The current directory, variables and functions carry over "
    "to the next call, but traps, job numbers and `set` options do not. There is no terminal and "
    "standard input is empty, so a program cannot ask you questions. Start a server with "
    "`cmd >log 2>&1 & pid=$!`, and stop it with `kill $pid`. It ends when the sandbox does. "
    "The middle of a very long output is cut.",
    BashInput,
    bash,
    hint="Run programs, tests and git. To read, search or change files, prefer the file tools.",
    describe_limits=_describe_timeouts,
    needs=_needs,
    changes_files=True,
    times_itself=True,
    max_output_length=30_000,
)

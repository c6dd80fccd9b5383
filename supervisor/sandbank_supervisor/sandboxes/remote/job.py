"""A program that runs detached in a remote sandbox, so that no call has to last as long as it.

Its script, input, output and status are files that start with one prefix. The script is uploaded,
which keeps its variables out of every argument list.
"""

import asyncio
import base64
import contextlib
import io
import logging
import shlex
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from signal import SIGKILL, Signals

from ...waiting import cancel_and_wait
from ..errors import ProviderError, RateLimited, SandboxError, WrongState
from ..process import ExitStatus, Sink
from .channel import Channel, Feed

UNREAD = 1 << 20
"""Unread bytes of a stream that the supervisor buffers. The rest waits in the sandbox."""
PIECE = 1 << 19
END_TIMEOUT = 15
"""After a failed write, the seconds to wait to learn whether the process has simply ended."""
POLL_RETRIES = 8
"""How many polls may fail in a row. With the growing pauses, they take about two minutes."""

# The program gets a group of its own, which can be killed without the shell that notes its status.
SUPERVISE = 'setsid sh "$0.run"; echo $? $(wc -c <"$0.out") $(wc -c <"$0.err") >"$0.end"'
OPEN = ': >>"$J.out"; : >>"$J.err"'
# The second setsid leads a group, so it forks and returns.
DETACH = f"""setsid setsid sh -c '{SUPERVISE}' "$J" </dev/null >/dev/null 2>&1"""
# Waits about 10 s for the end or for new output. Prints the status, then a piece of each stream.
# A program that is lost together with its shell counts as killed.
POLL = """
news() {{ [ $(wc -c <"$J.out") -gt {out} ] || [ $(wc -c <"$J.err") -gt {err} ]; }}
gone() {{ ! kill -0 $1 || {{ read -r _ _ state _ </proc/$1/stat && [ "$state" = Z ]; }}; }}
lost() {{ read pid shell <"$J.pid" && gone $pid && gone $shell && [ ! -s "$J.end" ]; }}
for pause in .01 .02 .03 .05 .1 .1 .2 .2 .3 .5 .5 .5 .5 1 1 1 1 1 1 1; do
  [ -s "$J.end" ] && break
  case $pause in .0*) ;; *) news && break;; esac
  lost 2>/dev/null && echo 137 $(wc -c <"$J.out") $(wc -c <"$J.err") >"$J.end"
  sleep $pause
done
[ -e "$J.out" ] || exit 1
printf '@%s@' "$(cat "$J.end" 2>/dev/null)"
[ -s "$J.out" ] && tail -c +$(({out} + 1)) "$J.out" 2>/dev/null | head -c {size} | base64
printf @
[ -s "$J.err" ] && tail -c +$(({err} + 1)) "$J.err" 2>/dev/null | head -c {size} | base64
printf @
"""
# The script notes its id and then looks for this mark, so a kill that comes first still counts.
KILL = ': >"$J.stop"; {{ read pid _ <"$J.pid" && kill -s {signal} -- -$pid; }} 2>/dev/null; true'

logger = logging.getLogger("sandbank.supervisor")


def exports(env: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())


class Job:
    def __init__(self, prefix: str, run: Callable[[str], Awaitable[str]], piece: int) -> None:
        self.prefix = prefix
        self._run = run
        self._piece = piece
        self._named = f"J={shlex.quote(prefix)}\n"
        self._launch = DETACH

    def script(self, preamble: str, argv: Sequence[str], *, fed: bool, merge_stderr: bool) -> bytes:
        """The content of the file `PREFIX.run`. If `fed`, the files `PREFIX.in.*` are its input."""
        here = shlex.quote(self.prefix)
        return "\n".join(
            [
                f"exec >>{here}.out 2>{'&1' if merge_stderr else f'>{here}.err'}",
                f"echo $$ $PPID >{here}.pid; rm -f {here}.run; [ -e {here}.stop ] && exit 137",
                preamble,
                f"cat {here}.in.* | {shlex.join(argv)}" if fed else f"exec {shlex.join(argv)}",
            ]
        ).encode(errors="surrogateescape")

    async def start_fed(self, channel: Channel) -> Feed:
        """Start the program now, on the service's stream of input."""
        self._launch = ""
        return await channel.feed(f"""{self._named}{OPEN}; exec sh -c '{SUPERVISE}' "$J" """)

    async def follow(
        self, out: Sink, err: Sink, room: Callable[[], Awaitable[object]] | None = None
    ) -> ExitStatus:
        """Start the program, and pass on its output until it ends. `room` can delay each poll."""
        launch = f'if mkdir "$J.once" 2>/dev/null; then {OPEN}; {self._launch}\nfi'
        seen = [0, 0]
        while True:
            poll = POLL.format(out=seen[0], err=seen[1], size=self._piece)
            end, pieces = _parse(await self._run_with_retries(self._named + launch + poll))
            for index, sink in enumerate((out, err)):
                # What its children write after its end is dropped.
                piece = pieces[index][: max(0, end[index + 1] - seen[index]) if end else None]
                seen[index] += len(piece)
                if piece:
                    sink(piece)
            if end and (not any(pieces) or (seen[0] >= end[1] and seen[1] >= end[2])):
                return ExitStatus(end[0])
            if room:
                await room()

    async def kill(self, signal: int = SIGKILL) -> None:
        await self._run(self._named + KILL.format(signal=Signals(signal).name[3:]))

    async def _run_with_retries(self, script: str) -> str:
        """A poll changes nothing, so it can be repeated after a network error."""
        for failures in range(POLL_RETRIES):
            try:
                return await self._run(script)
            except (ProviderError, RateLimited) as error:
                if isinstance(error, ScriptFailed):
                    raise
                pause = min(getattr(error, "retry_after", None) or 2**failures / 2, 60)
                logger.warning("Asking again in %g s for a command's output: %s", pause, error)
                await asyncio.sleep(pause)
        return await self._run(script)


class ScriptFailed(ProviderError):
    """One of Sandbank's own scripts failed in the sandbox, so repeating the call will not help."""


def _parse(answer: str) -> tuple[list[int], list[bytes]]:
    try:
        *_, status, out, err, _ = answer.split("@")
        end = [int(number) for number in status.split()]
        if len(end) not in (0, 3):
            raise ValueError(status)
        return end, [base64.b64decode(out), base64.b64decode(err)]
    except ValueError:
        raise ScriptFailed(f"a command's status cannot be read: {answer[:200]!r}") from None


NewJob = Callable[..., AbstractAsyncContextManager[Job]]
"""`RemoteSandbox.job` with all its arguments but `source`."""
Call = Callable[[], AbstractAsyncContextManager[Channel]]
"""Surrounds one call on the sandbox's channel, and translates its errors."""


class JobProcess(ABC):
    """A job as a `Process`. If the sandbox is lost, the process counts as killed."""

    def __init__(self, new_job: NewJob) -> None:
        self._outputs = _Output(), _Output()
        self.stdout, self.stderr = (output.reader for output in self._outputs)
        self._new_job = new_job
        self._job: Job | None = None
        self._closed = asyncio.Event()
        self._killed = False
        self._error: SandboxError | None = None
        self.running = asyncio.create_task(self._run())
        self.running.add_done_callback(self._end_output)

    @abstractmethod
    def _begin(self) -> AbstractAsyncContextManager[Job]: ...

    def close_stdin(self) -> None:
        self._closed.set()

    async def wait(self) -> ExitStatus:
        await asyncio.wait([self.running])
        if not self.running.cancelled() and (status := self.running.result()):
            return status
        return ExitStatus(signal=SIGKILL, cause=str(self._error) if self._error else None)

    async def kill(self, signal: int = SIGKILL) -> None:
        if self._job:
            with contextlib.suppress(WrongState):
                await self._job.kill(signal)
            self._killed |= signal == SIGKILL
            if self._killed and not all(output.has_room.is_set() for output in self._outputs):
                await cancel_and_wait(self.running)

    async def _run(self) -> ExitStatus | None:
        try:
            async with self._begin() as self._job:
                return await self._job.follow(
                    self.stdout.feed_data, self.stderr.feed_data, self._room
                )
        except SandboxError as error:
            self._error = error
            return None

    async def _room(self) -> None:
        """Output that nobody reads must not hold up the end of a killed process."""
        for output in self._outputs:
            if self._killed and not output.has_room.is_set():
                raise asyncio.CancelledError
            await output.has_room.wait()

    def _end_output(self, _: object) -> None:
        self.stdout.feed_eof()
        self.stderr.feed_eof()


class Batch(JobProcess):
    """A process whose input is collected first. It starts when the caller closes that input."""

    def __init__(self, new_job: NewJob) -> None:
        super().__init__(new_job)
        self._input = io.BytesIO()

    async def write(self, data: bytes) -> None:
        if self._closed.is_set():
            raise BrokenPipeError("the process's input is closed")
        self._input.write(data)

    @contextlib.asynccontextmanager
    async def _begin(self) -> AsyncIterator[Job]:
        await self._closed.wait()
        self._input.seek(0)
        async with self._new_job(source=self._input) as job:
            yield job


class Streamed(JobProcess):
    """A process that starts at once, and gets any input through the service's own stream."""

    def __init__(self, new_job: NewJob, call: Call, stdin: bool) -> None:
        super().__init__(new_job)
        self._call = call
        self._stdin = stdin
        self._feed: Feed | None = None
        self._writing = asyncio.Lock()
        self._begun = asyncio.get_running_loop().create_future()

    async def started(self) -> bool:
        """Wait until the job has begun. Returns False if the sandbox was destroyed first."""
        try:
            await asyncio.wait([self._begun, self.running], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await cancel_and_wait(self.running)
            raise
        if self._error and not self._begun.done():
            raise self._error
        return self._begun.done()

    async def write(self, data: bytes) -> None:
        if not self._feed or self._closed.is_set():
            raise BrokenPipeError("the process's input is not open")
        async with self._writing:
            for start in range(0, len(data), PIECE):
                if not await self._deliver(self._feed.send(data[start : start + PIECE])):
                    raise BrokenPipeError("the process has ended")

    @contextlib.asynccontextmanager
    async def _begin(self) -> AsyncIterator[Job]:
        async with self._new_job() as job, contextlib.AsyncExitStack() as stack:
            if self._stdin:
                async with self._call() as channel:
                    self._feed = await job.start_fed(channel)
                closing = asyncio.create_task(self._close(self._feed))
                stack.push_async_callback(cancel_and_wait, closing)
            self._begun.set_result(None)
            yield job

    async def _close(self, feed: Feed) -> None:
        await self._closed.wait()
        try:
            async with self._writing:
                await self._deliver(feed.aclose())
        except SandboxError as error:  # The process would wait for more input forever.
            self._error = error
            self.running.cancel()

    async def _deliver(self, call: Awaitable[None]) -> bool:
        """Returns False if the process has ended, which each service reports differently."""
        calling = asyncio.ensure_future(call)
        try:
            await asyncio.wait([calling, self.running], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait(calling)
        if not calling.cancelled() and not calling.exception():
            return True
        if (await asyncio.wait([self.running], timeout=END_TIMEOUT))[0]:
            return False
        async with self._call():
            calling.result()
        return False


class _Output(asyncio.ReadTransport):
    def __init__(self) -> None:
        super().__init__()
        self.has_room = asyncio.Event()
        self.has_room.set()
        self.reader = asyncio.StreamReader(UNREAD // 2)
        self.reader.set_transport(self)

    def pause_reading(self) -> None:
        self.has_room.clear()

    def resume_reading(self) -> None:
        self.has_room.set()

"""A program that runs detached in a remote sandbox, so that no call has to last as long as it.

Its script, input, output and status are files that start with one prefix. The script is uploaded,
which keeps its variables out of every argument list.
"""

import asyncio
import base64
import logging
import shlex
from collections.abc import Awaitable, Callable, Mapping, Sequence
from signal import SIGKILL, Signals

from ..errors import ProviderError, RateLimited
from ..process import ExitStatus
from ..sandbox import Sink
from .channel import Channel, Feed

PATIENCE = 8
"""Looks at a running job that may fail in a row, with growing pauses: about two minutes."""

# The program gets a group of its own, which can be killed without the shell that notes its status.
ATTEND = 'setsid sh "$0.run"; echo $? $(wc -c <"$0.out") $(wc -c <"$0.err") >"$0.end"'
OPEN = ': >>"$J.out"; : >>"$J.err"'
# The second setsid leads a group, so it forks and returns.
DETACH = f"""setsid setsid sh -c '{ATTEND}' "$J" </dev/null >/dev/null 2>&1"""
# Waits about 10 s for the end or for new output. Prints the status, then a piece of each stream.
# A program that is lost together with its shell counts as killed.
LOOK = """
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
        """What belongs in the file `PREFIX.run`. If `fed`, the files `PREFIX.in.*` are input."""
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
        return await channel.feed(f"""{self._named}{OPEN}; exec sh -c '{ATTEND}' "$J" """)

    async def follow(
        self, out: Sink, err: Sink, room: Callable[[], Awaitable[object]] | None = None
    ) -> ExitStatus:
        """Start the program, and hand on its output until it has ended, while there is `room`."""
        launch = f'if mkdir "$J.once" 2>/dev/null; then {OPEN}; {self._launch}\nfi'
        seen = [0, 0]
        while True:
            look = LOOK.format(out=seen[0], err=seen[1], size=self._piece)
            end, pieces = _parse(await self._insist(self._named + launch + look))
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

    async def _insist(self, script: str) -> str:
        """A look changes nothing, and hours of work should outlive a hitch in the network."""
        for failures in range(PATIENCE):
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
    """The call arrived, and one of our own scripts failed in the sandbox."""


def _parse(answer: str) -> tuple[list[int], list[bytes]]:
    try:
        *_, status, out, err, _ = answer.split("@")
        end = [int(number) for number in status.split()]
        if len(end) not in (0, 3):
            raise ValueError(status)
        return end, [base64.b64decode(out), base64.b64decode(err)]
    except ValueError:
        raise ScriptFailed(f"a command's status cannot be read: {answer[:200]!r}") from None

"""Keeps results small enough for a model's context."""

import bisect
import json
from collections.abc import Collection
from dataclasses import dataclass
from secrets import token_hex
from typing import Any

from pydantic_ai import BinaryContent

from sandbank_agent.quoting import STASH, cut

from ...sandboxes import Sandbox, SandboxError
from .tool import Result

MAX_LINE = 2000
ITEM = 20
"""The characters that one item of a list counts for, when text and lists are cut together."""
ADVICE = (
    "This output is long. If you can, ask for less next time: narrow the pattern or the path, "
    "set offset and limit, or pipe a command through head, tail or grep."
)


@dataclass(frozen=True)
class OutputPolicy:
    """Limits the size of results, which is measured in characters of JSON.

    A result over `redirection_threshold` gets a hint to ask for less, and a result over
    `max_output_length` is cut. The tools in `stash` also have their long results saved in a file.
    """

    redirection_threshold: int = 20_000
    max_output_length: int = 30_000
    stash: Collection[str] = ()


def cut_line(line: str) -> str:
    extra = len(line) - MAX_LINE
    return f"{line[:MAX_LINE]} [{extra} characters cut]" if extra > 0 else line


def encodable(value: Any) -> Any:
    """Escapes lone surrogates (from file names or broken emoji), which no request can carry."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return [encodable(item) for item in value] if isinstance(value, list | tuple) else value


def room_for(limit: int | None, policy: OutputPolicy | None) -> int | None:
    """The largest result that `bounded` does not cut, for a tool that is not in `stash`."""
    if policy is None:
        return limit
    room = policy.max_output_length - _size({"_hint": ADVICE})
    return min(room, limit or room)


def files_in(result: Result) -> dict[str, BinaryContent]:
    """The values that reach a model as files, and not as JSON."""
    return {key: value for key, value in result.items() if isinstance(value, BinaryContent)}


async def bounded(
    result: Result, tool: str, limit: int | None, policy: OutputPolicy | None, sandbox: Sandbox
) -> Result:
    """Apply the tool's `limit` and the policy together, so that markers count all that was cut."""
    if files := files_in(result):
        rest = {key: value for key, value in result.items() if key not in files}
        return await bounded(rest, tool, limit, policy, sandbox) | files
    result = encodable(result)
    size = _size(result)
    if policy is None or size <= min(policy.redirection_threshold, policy.max_output_length):
        return result if limit is None or size <= limit else _shrink(result, limit)
    hint = ADVICE + (await _stash(result, tool, sandbox) if tool in policy.stash else "")
    room = policy.max_output_length - _size({"_hint": hint})
    if size > min(room, limit or room):
        limits = range(1, min(room, limit or room) + 1)
        fitting = bisect.bisect_right(limits, room, key=lambda n: _size(_shrink(result, n)))
        result = _shrink(result, max(fitting, 1))
    return {**result, "_hint": hint}


def _shrink(result: Result, limit: int) -> Result:
    """Shortens the values of a result, and keeps all of its keys."""
    return {key: _smaller(value, limit) for key, value in result.items()}


def _smaller(value: Any, limit: int) -> Any:
    most = max(limit // ITEM, 1)
    if isinstance(value, str):
        return cut(value, limit)
    if isinstance(value, list | tuple):
        rest = [f"[{len(value) - most} more items cut]"] if len(value) > most else []
        return [_smaller(item, limit) for item in value[:most]] + rest
    if isinstance(value, dict):
        items = list(value.items())
        most = max(most, 10)
        more = {"_cut": f"{len(items) - most} more keys"} if len(items) > most else {}
        return _shrink(dict(items[:most]), limit) | more
    return value


def _size(result: Result) -> int:
    return len(json.dumps(result, ensure_ascii=False, default=str))


async def _stash(result: Result, tool: str, sandbox: Sandbox) -> str:
    """Save the whole result as lines, which Read and Grep can page through, and say where."""
    path = f"{sandbox.workdir}/{STASH}/{tool}-{token_hex(4)}.txt"
    text = "".join(f"--- {key}\n{_lines(value)}\n" for key, value in result.items())
    try:
        await sandbox.write_ignored(path, text)
    except SandboxError as error:
        return f" The complete output could not be saved: {error}"
    return f" The complete output is in {path}"


def _lines(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_lines, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

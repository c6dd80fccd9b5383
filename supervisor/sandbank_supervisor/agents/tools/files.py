"""The tools Read, Write and Edit, and the check of which paths a file tool may use."""

import codecs
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from pydantic import Field

from ...policy import Need
from ...policy.rules import within
from .executor import Executor
from .output import cut_line
from .tool import Call, Parameters, Result, Tool, ToolError

DEFAULT_LINES = 500
MAX_FILE = 64 << 20
"""Bytes of a file that Read or Edit takes."""
ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
WILDCARD = re.compile(r"[*?\[{]")


@dataclass(frozen=True)
class ResolvedPath:
    path: str
    """Absolute, and free of `..` and links."""
    allows: Callable[[str], bool]
    """Tells whether the tool may use another resolved path."""


def split_glob(pattern: str) -> tuple[str, str]:
    """The folder before the first segment with a wildcard, and the rest."""
    parts = PurePosixPath(pattern).parts
    fixed = next((n for n, part in enumerate(parts) if WILDCARD.search(part)), len(parts))
    return str(PurePosixPath(*parts[:fixed])), "/".join(parts[fixed:])


async def locate(path: str, call: Call, *, to_search: bool = False) -> ResolvedPath:
    """Resolve `path`, and refuse it outside `allowed_paths`.

    A search may start in any folder that can hold allowed files, and must then filter its matches.
    """
    allowed = call.options.allowed_paths
    globs = [split_glob(pattern) for pattern in allowed or ()]
    real, *folders = await call.executor.resolve(path, *(folder for folder, _ in globs))
    rules = [(folder, rest) for folder, (_, rest) in zip(folders, globs, strict=True)]

    def allows(found: str) -> bool:
        return allowed is None or any(within(found, [rest or "."], base) for base, rest in rules)

    may_hold = to_search and any(
        PurePosixPath(base).is_relative_to(real)
        or (rest and PurePosixPath(real).is_relative_to(base))
        for base, rest in rules
    )
    if not (allows(real) or may_hold):
        raise ToolError(
            f"{path} is outside the allowed paths ({', '.join(allowed or ['there are none'])})."
        )
    return ResolvedPath(real, allows)


def needs_path(action: str, parameter: str) -> Callable[[Any, Executor], Awaitable[list[Need]]]:
    async def needs(args: Any, executor: Executor) -> list[Need]:
        (real,) = await executor.resolve(getattr(args, parameter))
        return [Need(kind="workspace.path", action=action, scope=real)]

    return needs


class FileInput(Parameters):
    file_path: str = Field(min_length=1, description="Absolute, or from the working directory.")


class ReadInput(FileInput):
    offset: int = Field(1, ge=0, description="The number of the first line.")
    limit: int | None = Field(None, gt=0, description="How many lines.")


class WriteInput(FileInput):
    content: str


class EditInput(FileInput):
    old_string: str = Field(description="The exact text to replace, without line numbers.")
    new_string: str
    replace_all: bool = False


async def read(args: ReadInput, call: Call) -> Result:
    path = (await locate(args.file_path, call)).path
    first = max(args.offset, 1)
    end = first - 1 + (args.limit or DEFAULT_LINES)
    result: Result
    if await call.executor.sandbox.is_directory(path):
        names = await call.executor.sandbox.read_dir(path)
        total, unit = len(names), "entries"
        result = {"entries": [_printable(name) for name in names[first - 1 : end]]}
    else:
        text, _ = await _load(path, args, call)
        lines = text.removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
        if not lines[-1]:
            lines.pop()
        total, unit = len(lines), "lines"
        numbered = enumerate(lines[first - 1 : end], first)
        content = "\n".join(f"{number}\t{cut_line(line)}" for number, line in numbered)
        result = {"content": _printable(content), "total_lines": total}
    if end < total and not args.limit:
        result["note"] = f"{total - end} more {unit} follow. Go on with offset={end + 1}."
    elif first > max(total, 1):
        result["note"] = f"There are only {total} {unit}."
    return result


async def write(args: WriteInput, call: Call) -> Result:
    data = args.content.encode()
    await _save((await locate(args.file_path, call)).path, data, call)
    return {"bytes_written": len(data)}


async def edit(args: EditInput, call: Call) -> Result:
    old, new = args.old_string, args.new_string
    if not old:
        raise ToolError("old_string is empty. To make a file or replace all of it, use Write.")
    if old == new:
        raise ToolError("old_string and new_string are equal, so nothing would change.")
    path = (await locate(args.file_path, call)).path
    text, encoding = await _load(path, args, call)
    # Read shows no carriage returns, so the model cannot know to send them.
    if "\r\n" in text and (old not in text or text.count("\r\n") == text.count("\n")):
        old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
    count = text.count(old)
    if not count:
        raise ToolError(f"old_string is not in {args.file_path}. Read it, and copy the exact text.")
    if count > 1 and not args.replace_all:
        raise ToolError(
            f"old_string occurs {count} times in {args.file_path}. "
            "Add the lines around it, or set replace_all."
        )
    await _save(path, text.replace(old, new).encode(encoding, "surrogateescape"), call)
    return {"replacements": count}


async def _load(path: str, args: FileInput, call: Call) -> tuple[str, str]:
    """Returns a file's text, and the encoding that turns it back into the same bytes."""
    try:
        data = await call.executor.sandbox.read_file(path, limit=MAX_FILE)
    except FileNotFoundError:
        raise ToolError(f"There is no file {args.file_path}. Look for it with Glob.") from None
    encoding = ENCODINGS.get(data[:2], "utf-8")
    text = data.decode(encoding, "surrogateescape")
    if "\0" in text:
        raise ToolError(f"{args.file_path} is a binary file. Use Bash to look into it.")
    return text, encoding


async def _save(path: str, data: bytes, call: Call) -> None:
    limit = call.options.max_file_size
    if limit is not None and len(data) > limit:
        raise ToolError(f"The file would have {len(data)} bytes, and the limit is {limit}.")
    await call.executor.replace_file(path, data)


def _printable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")


READ = Tool(
    "Read",
    f"Read a text file as numbered lines, {DEFAULT_LINES} at a time, or list a folder.",
    ReadInput,
    read,
    hint="Read a file before you change it. Give offset and limit for a long one.",
    needs=needs_path("read", "file_path"),
    max_output_length=60_000,
)
WRITE = Tool(
    "Write",
    "Create or overwrite a file, and the folders above it.",
    WriteInput,
    write,
    hint="Make a new file, or replace all of one.",
    needs=needs_path("write", "file_path"),
    changes_files=True,
)
EDIT = Tool(
    "Edit",
    "Replace exact text in a file. It must occur once, unless replace_all is set.",
    EditInput,
    edit,
    hint="Change part of a file. Quote enough of it to match in one place.",
    needs=needs_path("write", "file_path"),
    changes_files=True,
)

"""The tools Read, Write and Edit, and the check of which paths a file tool may use."""

import asyncio
import difflib
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from pydantic import Field

from ...policy import Need
from ...policy.rules import within
from ...sandboxes.errors import FileTooLarge
from .executor import Executor
from .images import is_image, show_image
from .output import MAX_LINE, cut_line
from .text import TextFile, plain
from .tool import Call, Parameters, Result, Tool, ToolError

DEFAULT_LINES = 500
MAX_FILE = 64 << 20
"""The most bytes that a file may have for Read, Write and Edit."""
AROUND_PAGE = 400
"""The characters that the result of Read may need besides its lines."""
NOT_UTF_8 = "is not UTF-8: it may be in an older encoding, such as Windows-1252"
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
    file_path: str = Field(
        min_length=1,
        description="An absolute path, or one relative to the folder in which you started. "
        "`cd` in Bash does not change that folder.",
    )


class ReadInput(FileInput):
    offset: int = Field(
        1, ge=0, description="The number of the first line to read, counted from 1."
    )
    limit: int | None = Field(
        None, gt=0, description=f"How many lines to read. The default is {DEFAULT_LINES}."
    )


class WriteInput(FileInput):
    content: str


class EditInput(FileInput):
    old_string: str = Field(description="The exact text to replace, without line numbers.")
    new_string: str
    replace_all: bool = False


@dataclass(frozen=True)
class Change:
    """What a call of Write or Edit would do. `before` is None if there is no such file yet."""

    path: str
    before: bytes | None
    after: bytes
    result: Result


async def read(args: ReadInput, call: Call) -> Result:
    path, name = (await locate(args.file_path, call)).path, args.file_path
    first = max(args.offset, 1)
    end = first - 1 + (args.limit or DEFAULT_LINES)
    result: Result
    notes = []
    if await call.executor.sandbox.is_directory(path):
        names = await call.executor.sandbox.read_dir(path)
        total, unit = len(names), "entries"
        page = _fitting(map(_printable, names[first - 1 : end]), call.room)
        result = {"entries": page}
    else:
        data = await _existing(path, name, call)
        if is_image(data):
            return await asyncio.to_thread(show_image, data, name)
        file = _as_text(data, name)
        lines = file.text.split("\n")
        if not lines[-1]:
            lines.pop()
        total, unit = len(lines), "lines"
        numbered = enumerate(lines[first - 1 : end], first)
        page = _fitting((f"{n}\t{_printable(cut_line(line))}" for n, line in numbered), call.room)
        if not _has_cut_line(lines):
            call.seen.note_page(path, data, range(first, first + len(page)), total)
        result = {"content": "\n".join(page), "total_lines": total}
        if not file.is_unicode:
            notes.append(f"This file {NOT_UTF_8}. Bytes that are not UTF-8 are shown as \ufffd.")
    last = first - 1 + len(page)
    if last < total and (last < end or not args.limit):
        notes.append(f"{total - last} more {unit} follow. Continue with offset={last + 1}.")
    elif first > max(total, 1):
        notes.append(f"There are only {total} {unit}.")
    return {**result, "note": " ".join(notes)} if notes else result


def _has_cut_line(lines: list[str]) -> bool:
    return max(map(len, lines), default=0) > MAX_LINE


def _fitting(items: Iterable[str], room: int | None) -> list[str]:
    """The first items, as many as fit in a result that is not cut, and at least one."""
    page, size = list[str](), AROUND_PAGE
    for item in items:
        size += len(json.dumps(item, ensure_ascii=False)) + len(", ")
        if page and room is not None and size > room:
            break
        page.append(item)
    return page


async def plan_write(args: WriteInput, call: Call) -> Change:
    path, name = (await locate(args.file_path, call)).path, args.file_path
    before = await _content(path, name, call)
    if before and call.seen.is_enforced and (line := call.seen.first_unread_line(path, before)):
        raise ToolError(f"Nothing was written, because {_explain_unread(name, before, line)}")
    file = TextFile.decode(before or b"") or TextFile()
    _check_encoding(file, name, args.content)
    after = file.with_content(args.content)
    return Change(path, before, after, {"bytes_written": len(after)})


def _explain_unread(name: str, data: bytes, first_unread_line: int) -> str:
    """Sends the model to Read only if Read can show all of the file."""
    start_afresh = "To replace the whole file, delete it with Bash first."
    if is_image(data) or not (file := TextFile.decode(data)):
        return f"{name} is a binary file. {start_afresh}"
    if _has_cut_line(file.text.split("\n")):
        return f"{name} has a line that is too long for Read to show. Use Edit. {start_afresh}"
    return (
        f"you have not read all of {name}, or it may have changed since you last saw it. "
        f"Read it from offset={first_unread_line} to its end and try again, or use Edit."
    )


async def plan_edit(args: EditInput, call: Call) -> Change:
    old, new, name = plain(args.old_string), args.new_string, args.file_path
    if not old:
        raise ToolError("old_string is empty. To make a file or replace all of it, use Write.")
    if new in (old, args.old_string):
        raise ToolError(
            "old_string and new_string are equal, apart from line endings, so nothing would change."
        )
    path = (await locate(name, call)).path
    file = _as_text(before := await _existing(path, name, call), name)
    _check_encoding(file, name, old + new)
    count = file.text.count(old)
    if not count:
        raise ToolError(f"old_string is not in {name}. Read it, and copy the exact text.")
    # `count` misses places that overlap, as in a run of equal lines.
    if file.text.find(old) != file.text.rfind(old) and not args.replace_all:
        how_often = f"{count} times" if count > 1 else "more than once"
        raise ToolError(
            f"old_string occurs {how_often} in {name}. Add the lines around it, or set replace_all."
        )
    after = await asyncio.to_thread(file.with_replacement, old, new)
    return Change(path, before, after, {"replacements": count})


async def write(args: WriteInput, call: Call) -> Result:
    change = await plan_write(args, call)
    await _save(change, call)
    call.seen.note_whole(change.path, change.after)
    return change.result


async def edit(args: EditInput, call: Call) -> Result:
    change = await plan_edit(args, call)
    await _save(change, call)
    call.seen.note_edit(change.path, change.before or b"", change.after)
    return change.result


def diff_of(plan: Callable[[Any, Call], Awaitable[Change]]) -> Callable[..., Awaitable[str]]:
    async def diff(args: FileInput, call: Call) -> str:
        return await asyncio.to_thread(_diff, await plan(args, call), call.executor.folder)

    return diff


def _diff(change: Change, folder: str) -> str:
    """A unified diff. If the given path is a link, the diff names the link's target."""

    def lines(data: bytes) -> list[str]:
        file = TextFile.decode(data)
        return re.findall(r".*\n|.+", _printable(file.text)) if file else ["(binary content)\n"]

    name = change.path.removeprefix(folder)
    old_name = "/dev/null" if change.before is None else name
    diff = difflib.unified_diff(lines(change.before or b""), lines(change.after), old_name, name)
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in diff
    )


async def _content(path: str, name: str, call: Call) -> bytes | None:
    try:
        return await call.executor.sandbox.read_file(path, limit=MAX_FILE)
    except FileNotFoundError:
        return None
    except FileTooLarge:
        size = f"{MAX_FILE >> 20} MiB"
        raise ToolError(f"{name} is over {size}, too large for this tool. Use Bash.") from None


async def _existing(path: str, name: str, call: Call) -> bytes:
    if (content := await _content(path, name, call)) is None:
        raise ToolError(f"There is no file {name}. Look for it with Glob.")
    return content


def _as_text(data: bytes, name: str) -> TextFile:
    if not (file := TextFile.decode(data)):
        raise ToolError(f"{name} is a binary file. Use Bash to look into it.")
    return file


def _check_encoding(file: TextFile, name: str, text: str) -> None:
    if not (file.is_unicode or text.isascii()):
        raise ToolError(
            f"{name} {NOT_UTF_8}. Characters outside ASCII would damage it, so nothing was "
            "changed. Keep to ASCII, or use Bash with iconv if you know the encoding."
        )


async def _save(change: Change, call: Call) -> None:
    limit = call.options.max_file_size
    if limit is not None and len(change.after) > limit:
        raise ToolError(f"The file would have {len(change.after)} bytes, but the limit is {limit}.")
    await call.executor.replace_file(change.path, change.after)


def _printable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")


READ = Tool(
    "Read",
    "Read a text file, look at an image (PNG, JPEG, GIF or WebP), or list a folder. Each line of "
    f"text follows its number and a tab, and is cut at {MAX_LINE} characters. A long file comes in "
    "pages, and a note gives the offset of the next page.",
    ReadInput,
    read,
    hint="Read a file before you change it. For a long file, give offset and limit.",
    needs=needs_path("read", "file_path"),
    max_output_length=60_000,
)
WRITE = Tool(
    "Write",
    "Create a file, with any missing folders, or replace all of a file's content. If you have the "
    "tool Read, you can replace only a file that you have seen in full with Read or made with "
    "Write, and that nothing but your own Edit has changed since.",
    WriteInput,
    write,
    hint="Create a file, or replace its whole content.",
    needs=needs_path("write", "file_path"),
    diff=diff_of(plan_write),
    changes_files=True,
)
EDIT = Tool(
    "Edit",
    "Replace exact text in a file. old_string must occur exactly once, unless replace_all is set.",
    EditInput,
    edit,
    hint="Change part of a file. Quote enough of it to match in one place.",
    needs=needs_path("write", "file_path"),
    diff=diff_of(plan_edit),
    changes_files=True,
)

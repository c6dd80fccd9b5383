"""Read, Write and Edit."""

import codecs

from pydantic import Field

from .output import cut_line
from .paths import locate, needs_path
from .tool import Call, Parameters, Result, Tool, ToolError

DEFAULT_LINES = 500
MAX_FILE = 64 << 20
"""Bytes of a file that Read or Edit takes."""
ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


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
    if await call.place.sandbox.is_directory(path):
        names = await call.place.sandbox.read_dir(path)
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
    """A file's text, and the encoding that gives its very bytes back."""
    try:
        data = await call.place.sandbox.read_file(path, limit=MAX_FILE)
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
    await call.place.replace_file(path, data)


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

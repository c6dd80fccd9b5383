"""The tools Glob and Grep. They run ripgrep, or `ripgrep_fallback.py` in a sandbox without it."""

import base64
import json
import posixpath
from collections.abc import Iterator
from importlib import resources
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from .executor import MAX_CAPTURE, Capture, Executor
from .files import ResolvedPath, locate, needs_path, split_glob
from .output import cut_line
from .tool import Call, Parameters, Result, Tool, ToolError

MAX_MATCHES = 1000
DEFAULT_PAGE = 200
MAX_CONTEXT = 100
# Apply .gitignore files even without a .git folder, but none from outside the searched folder.
FLAGS = (
    *("--no-config", "--no-require-git", "--hidden", "--no-messages"),
    *(f"--no-ignore-{source}" for source in ("parent", "global", "dot", "exclude")),
)
SORTS_ACROSS_FOLDERS = 14
"""Older versions, such as Debian 12's, sort by age only within each folder."""
FIND = """
program=$(command -v rg) && version=$("$program" --version) && version=${version#ripgrep }
[ "${version%%.*}" -ge "$1" ] 2>/dev/null || program=$(command -v python3 || echo "$program")
echo "$program"
"""


class GlobInput(Parameters):
    pattern: str = Field(min_length=1, description="A glob, such as *.py or src/**/*.{js,ts}.")
    path: str = Field(
        ".", description="The folder to search. The default is the folder in which you started."
    )

    @model_validator(mode="after")
    def _start_at_the_fixed_folder(self) -> Self:
        """Splits `../src/*.py` into `../src` and `/*.py`, so that the real folder is checked."""
        if "/" in self.pattern:
            folder, rest = split_glob(self.pattern)
            if not rest:
                folder, rest = posixpath.split(folder)
            self.path, self.pattern = posixpath.join(self.path, folder), f"/{rest}"
        elif self.pattern.startswith(("!", "#")):
            self.pattern = f"\\{self.pattern}"
        return self


class GrepInput(Parameters):
    pattern: str = Field(description="A regular expression, in ripgrep's syntax.")
    path: str = Field(".", description="The file or folder to search.")
    output_mode: Literal["files_with_matches", "content", "count"] = "files_with_matches"
    ignore_case: bool = Field(False, alias="-i", description="Ignore case.")
    after: int | None = Field(
        None, alias="-A", ge=0, le=MAX_CONTEXT, description="Lines to show after each match."
    )
    before: int | None = Field(
        None, alias="-B", ge=0, le=MAX_CONTEXT, description="Lines to show before each match."
    )
    around: int = Field(
        0, alias="-C", ge=0, le=MAX_CONTEXT, description="Lines to show around each match."
    )
    glob: str | None = Field(None, description="Only files that match, such as *.py.")
    type: str | None = Field(None, description="Only files of a ripgrep type, such as py.")
    multiline: bool = Field(False, description="Let a match, and `.`, span lines.")
    head_limit: int = Field(
        DEFAULT_PAGE, ge=0, description="How many results to return, or 0 for all."
    )
    offset: int = Field(0, ge=0, description="How many results to skip.")


class _Search:
    """Runs ripgrep on one path, and reports files by the names that the other tools accept."""

    def __init__(self, call: Call, root: ResolvedPath, is_folder: bool, home: str) -> None:
        self._executor, self._root, self._home = call.executor, root, home.rstrip("/") + "/"
        self._folder, name = (root.path, "") if is_folder else posixpath.split(root.path)
        self._target = f"./{name}"

    @classmethod
    async def at(cls, path: str, call: Call) -> Self:
        root = await locate(path, call, to_search=True)
        is_folder = await call.executor.sandbox.is_directory(root.path)
        if not (is_folder or await call.executor.sandbox.file_exists(root.path)):
            raise ToolError(f"There is no file or folder {posixpath.normpath(path)}.")
        return cls(call, root, is_folder, *await call.executor.resolve("."))

    async def run(self, *flags: str) -> str:
        """Returns ripgrep's output. It searches hidden files, and skips unreadable ones."""
        executor = self._executor
        version = SORTS_ACROSS_FOLDERS if "--sortr=modified" in flags else 0
        if version not in executor.ripgrep:
            executor.ripgrep[version] = await _ripgrep_command(executor, version)
        argv = [*executor.ripgrep[version], *FLAGS, *flags, "--glob=!.git", self._target]
        out, err = Capture(), Capture()
        code = await executor.run(argv, out, err, cwd=self._folder)
        if code and (problem := err.text().strip()):
            raise ToolError(problem.removeprefix("rg: "))
        if code > 2:
            raise ToolError(f"The search ended with status {code}. Narrow the search.")
        if out.dropped:
            raise ToolError(
                f"The search found over {MAX_CAPTURE >> 20} MiB. Narrow the pattern or the path."
            )
        return out.text()

    async def files(self, *flags: str) -> list[str]:
        found = (await self.run("--null", *flags)).split("\0")[:-1]
        return [name for path in found if (name := self.name(path))]

    def name(self, found: str) -> str | None:
        """The name to report for a file that ripgrep found, or None if it is not allowed."""
        path = posixpath.normpath(posixpath.join(self._folder, found))
        return path.removeprefix(self._home) if self._root.allows(path) else None


async def glob(args: GlobInput, call: Call) -> Result:
    search = await _Search.at(args.path, call)
    found = await search.files("--files", "--sortr=modified", f"--glob={args.pattern}")
    result: Result = {"matches": found[:MAX_MATCHES]}
    if len(found) > MAX_MATCHES:
        result["note"] = f"These are the newest {MAX_MATCHES} of {len(found)}. Narrow the pattern."
    return result


async def grep(args: GrepInput, call: Call) -> Result:
    search = await _Search.at(args.path, call)
    flags = [f"--regexp={args.pattern}", "--sort=path", "--crlf"]
    flags += ["--ignore-case"] if args.ignore_case else []
    flags += ["--multiline", "--multiline-dotall"] if args.multiline else []
    flags += [f"--glob={args.glob}"] if args.glob else []
    flags += [f"--type={args.type}"] if args.type else []
    found: list[Any]
    if args.output_mode == "files_with_matches":
        key, found = "files", await search.files("--files-with-matches", *flags)
    elif args.output_mode == "count":
        output = await search.run("--count", "--with-filename", "--null", *flags)
        key, found = "counts", list(_counts(output, search))
    else:
        before, after = (args.around if n is None else n for n in (args.before, args.after))
        output = await search.run("--json", f"-B{before}", f"-A{after}", *flags)
        key, found = "matches", list(_matches(output, search, before, after))
    end = args.offset + (args.head_limit or len(found))
    result = {key: found[args.offset : end], "total": len(found)}
    return result | ({"next_offset": end} if end < len(found) else {})


def _counts(output: str, search: _Search) -> Iterator[Result]:
    path, *pieces = output.split("\0")
    for piece in pieces:
        count, _, following = piece.partition("\n")
        if name := search.name(path):
            yield {"file": name, "count": int(count)}
        path = following


def _matches(output: str, search: _Search, before: int, after: int) -> Iterator[Result]:
    lines: dict[int, str] = {}
    spans: list[range] = []
    for event in map(json.loads, output.split("\n")[:-1]):
        kind, data = event["type"], event["data"]
        if kind in ("match", "context"):
            texts = _text(data["lines"]).removesuffix("\n").split("\n")
            span = range(data["line_number"], data["line_number"] + len(texts))
            lines.update(zip(span, (cut_line(t.removesuffix("\r")) for t in texts), strict=True))
            spans += [span] if kind == "match" else []
        elif kind == "end":
            name = search.name(_text(data["path"]))
            for span in spans if name else ():
                match: Result = {"file": name, "line_number": span.start}
                match["line"] = "\n".join(lines[n] for n in span)
                for side, numbers in (
                    ("before", range(span.start - before, span.start)),
                    ("after", range(span.stop, span.stop + after)),
                ):
                    match |= {side: [lines[n] for n in numbers if n in lines]} if numbers else {}
                yield match
            lines, spans = {}, []


def _text(field: dict[str, str]) -> str:
    """ripgrep encodes text that is not UTF-8 as base64."""
    if "text" in field:
        return field["text"]
    return base64.b64decode(field["bytes"]).decode(errors="replace")


async def _ripgrep_command(executor: Executor, version: int) -> list[str]:
    program = (await executor.script(FIND, str(version))).strip()
    if not program:
        raise ToolError(
            "This sandbox has neither ripgrep nor python3. Add one to the image (apt-get install "
            "ripgrep), or use grep and find through Bash."
        )
    if program.endswith("rg"):
        return [program]
    source = resources.files(__package__).joinpath("ripgrep_fallback.py").read_text()
    return [program, "-I", "-S", "-c", source]  # -I: a project's own json.py is not imported.


GLOB = Tool(
    "Glob",
    "Find files by name, newest first. A pattern without a slash matches at any depth. Folders "
    "that .gitignore lists are skipped, unless you give such a folder as `path`.",
    GlobInput,
    glob,
    hint="Find files by name.",
    needs=needs_path("read", "path"),
)
GREP = Tool(
    "Grep",
    "Search the content of files. By default this returns the names of the files that match. Set "
    "output_mode to `content` for the lines (which -A, -B and -C extend), or to `count` for the "
    "number of matches in each file. Binary files are skipped, and so is whatever .gitignore "
    "lists, unless you give it as `path`.",
    GrepInput,
    grep,
    hint="Find text in files. Page with head_limit and offset.",
    needs=needs_path("read", "path"),
)
